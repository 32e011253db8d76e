"""PRISM's dataset YAML: groups of WebDataset folders, and presets over them."""

import math
import os
from pathlib import Path
from typing import Any

from workflow_lib.formats.webdataset.manifests import find_split_folders, find_tars
from workflow_lib.migrate.converters import to_bool, to_float, to_str_list
from workflow_lib.migrate.translation import ConfigTranslation, sanitize_name

_WEIGHT_REASON = "its share of the samples, whatever its size"


def translate_prism(t: ConfigTranslation, content: dict[str, Any]) -> None:
    """PRISM normalises weights over all chosen datasets, so each of our groups lists datasets and no groups."""
    root = t.use_dataset_override("") or t.get_value("daos.mount_base", default="")
    groups = {
        str(group): {str(name): f"groups.{group}.datasets.{name}" for name in _as_dict(_as_dict(body).get("datasets"))}
        for group, body in _as_dict(content.get("groups")).items()
    }
    blends = {group: _build_mixture(t, root, members, None) for group, members in groups.items()}
    for preset in _as_dict(content.get("presets")):
        chosen = t.get_value(f"presets.{preset}.groups", to_str_list, [])
        if unknown := [group for group in chosen if group not in groups]:
            t.errors.append(f"presets.{preset}.groups names '{unknown[0]}', which is no group. Correct it.")
        members = {name: key for group in chosen for name, key in groups.get(group, {}).items()}
        blends[preset] = _build_mixture(t, root, members, f"presets.{preset}")
        if blends[preset]:
            t.mark_mapped(f"presets.{preset}.groups", "groups")
        t.mark_not_needed(f"presets.{preset}.groups", why="it leaves no dataset")
    blends.setdefault(
        "all",
        _build_mixture(t, root, {name: key for members in groups.values() for name, key in members.items()}, None),
    )
    taken = t.config["datasets"]
    t.config["groups"] = {
        f"{sanitize_name(name)}{'-group' * (sanitize_name(name) in taken)}": blend
        for name, blend in blends.items()
        if blend
    }
    t.mark_mapped("daos.mount_base", "datasets", "it is put before each path")
    t.mark_not_needed("*.description *.skip_reason *.modality", why="it is a comment")
    t.mark_not_needed("groups.*.samples groups.*.shards", why="they are counted from the tars")
    t.mark_not_needed("daos.*", why="the mounted folder is all that is read")
    if t.request.model:
        t.set_model("")
        t.set_target("task.kind", "multimodal", why="name its encoders with --set, such as task.image.model=NAME")
        t.set_target("data.datasets", ["all"], why="PRISM's default. For a preset, give --set data.datasets=NAME")
        t.set_target("training.seed", 42)


def _build_mixture(t: ConfigTranslation, root: str, members: dict[str, str], preset: str | None) -> dict[str, float]:
    blend = {}
    for name, key in members.items():
        weights, shares = (
            f"{f'{preset}.{what}_overrides.{name} ' * bool(preset)}{key}.{what}" for what in ("weight", "proportion")
        )
        if t.get_value(f"{key}.skip", to_bool) or (weight := t.get_value(weights, to_float, 1.0)) <= 0:
            own = t.get_value(f"{key}.skip", to_bool) or not preset
            t.mark_not_needed(f"{key}.*" if own else weights.split()[0], why="the dataset is left out")
            continue
        added = _add_dataset(t, name, key, os.path.join(root, t.get_value(f"{key}.path", default=name)), shares)
        blend[added] = weight
        t.mark_mapped(weights, "groups", _WEIGHT_REASON)
        t.mark_not_needed(f"{key}.skip", why="it is switched off")
    return blend


def _add_dataset(t: ConfigTranslation, name: str, key: str, path: str, shares: str) -> str:
    folder, share = (
        Path(t.use_dataset_override(name) or t.request.resolve_path(path)),
        t.get_value(shares, to_float, 1.0),
    )
    own = find_split_folders(folder) if os.path.isdir(folder) else {}
    splits: dict[str, Any] = {"train": str(folder)} | ({"validation": str(folder)} if "validation" in own else {})
    if 0 < share < 1 and os.path.isdir(folder):
        tars = find_tars(own.get("train", folder))
        splits["train"], name = list(map(str, tars[: max(1, math.floor(len(tars) * share))])), f"{name}-{share:g}"
        t.mark_mapped(shares, f"datasets.{sanitize_name(name)}", "the first shards are named one by one")
    elif share != 1:
        t.mark_unsupported(shares, why="the first shards can be named only where the folder is at hand")
    t.mark_not_needed(shares, why="all shards are used")
    t.config["datasets"][name := sanitize_name(name)] = {"format": "webdataset", "splits": splits}
    t.mark_mapped(f"{key}.path", f"datasets.{name}")
    return name


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
