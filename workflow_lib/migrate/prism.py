"""PRISM's dataset YAML: groups of WebDataset folders, and presets over them."""

import math
import os
from pathlib import Path
from typing import Any

from workflow_lib.formats.webdataset.layouts import split_folders, tars_in
from workflow_lib.migrate.translation import Translation, usable_name
from workflow_lib.migrate.values import names, real, truth

_WEIGHT = "its share of the samples, whatever its size"


def translate_prism(t: Translation, content: dict[str, Any]) -> None:
    """PRISM normalises weights over all chosen datasets, so each of our groups lists datasets and no groups."""
    root = t.asset("") or t.value("daos.mount_base", default="")
    groups = {
        str(group): {str(name): f"groups.{group}.datasets.{name}" for name in _block(_block(body).get("datasets"))}
        for group, body in _block(content.get("groups")).items()
    }
    blends = {group: _blend(t, root, members, None) for group, members in groups.items()}
    for preset in _block(content.get("presets")):
        chosen = t.value(f"presets.{preset}.groups", names, [])
        if unknown := [group for group in chosen if group not in groups]:
            t.blockers.append(f"presets.{preset}.groups names '{unknown[0]}', which is no group. Correct it.")
        members = {name: key for group in chosen for name, key in groups.get(group, {}).items()}
        blends[preset] = _blend(t, root, members, f"presets.{preset}")
        if blends[preset]:
            t.account(f"presets.{preset}.groups", "groups")
        t.ignore(f"presets.{preset}.groups", why="it leaves no dataset")
    blends.setdefault(
        "all", _blend(t, root, {name: key for members in groups.values() for name, key in members.items()}, None)
    )
    taken = t.config["datasets"]
    t.config["groups"] = {
        f"{usable_name(name)}{'-group' * (usable_name(name) in taken)}": blend
        for name, blend in blends.items()
        if blend
    }
    t.account("daos.mount_base", "datasets", "it is put before each path")
    t.ignore("*.description *.skip_reason *.modality", why="it is a comment")
    t.ignore("groups.*.samples groups.*.shards", why="they are counted from the tars")
    t.ignore("daos.*", why="the mounted folder is all that is read")
    if t.request.model:
        t.set_model("")
        t.put("task.kind", "multimodal", why="name its encoders with --set, such as task.image.model=NAME")
        t.put("data.datasets", ["all"], why="PRISM's default. For a preset, give --set data.datasets=NAME")
        t.put("training.seed", 42)


def _blend(t: Translation, root: str, members: dict[str, str], preset: str | None) -> dict[str, float]:
    blend = {}
    for name, key in members.items():
        weights, shares = (
            f"{f'{preset}.{what}_overrides.{name} ' * bool(preset)}{key}.{what}" for what in ("weight", "proportion")
        )
        if t.value(f"{key}.skip", truth) or (weight := t.value(weights, real, 1.0)) <= 0:
            own = t.value(f"{key}.skip", truth) or not preset
            t.ignore(f"{key}.*" if own else weights.split()[0], why="the dataset is left out")
            continue
        added = _dataset(t, name, key, os.path.join(root, t.value(f"{key}.path", default=name)), shares)
        blend[added] = weight
        t.account(weights, "groups", _WEIGHT)
        t.ignore(f"{key}.skip", why="it is switched off")
    return blend


def _dataset(t: Translation, name: str, key: str, path: str, shares: str) -> str:
    folder, share = Path(t.asset(name) or t.request.locate(path)), t.value(shares, real, 1.0)
    own = split_folders(folder) if os.path.isdir(folder) else {}
    splits: dict[str, Any] = {"train": str(folder)} | ({"validation": str(folder)} if "validation" in own else {})
    if 0 < share < 1 and os.path.isdir(folder):
        tars = tars_in(own.get("train", folder))
        splits["train"], name = list(map(str, tars[: max(1, math.floor(len(tars) * share))])), f"{name}-{share:g}"
        t.account(shares, f"datasets.{usable_name(name)}", "the first shards are named one by one")
    elif share != 1:
        t.refuse(shares, why="the first shards can be named only where the folder is at hand")
    t.ignore(shares, why="all shards are used")
    t.config["datasets"][name := usable_name(name)] = {"format": "webdataset", "splits": splits}
    t.account(f"{key}.path", f"datasets.{name}")
    return name


def _block(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
