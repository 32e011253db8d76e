"""Translates PRISM's dataset YAML: groups of WebDataset folders, and presets that combine the groups.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

import math
import os
from pathlib import Path
from typing import Any

from workflow_lib.formats.webdataset.manifests import find_split_folders, find_tars
from workflow_lib.migrate.converters import to_bool, to_float, to_str_list
from workflow_lib.migrate.translation import ConfigTranslation, make_unique_name, sanitize_name


def translate_prism(t: ConfigTranslation, content: dict[str, Any]) -> None:
    """Adds the datasets of the parsed YAML `content`, and a Shardline group per PRISM group, per preset and for "all".

    PRISM normalises weights over all chosen datasets, so each Shardline group lists datasets, never other groups.
    A run is added only if the user gave `--model`.

    A Shardline group is an entry of the config's `groups`: a named mixture that maps datasets to their weights.
    """
    root = t.use_dataset_override("") or t.get_value("daos.mount_base", default="")
    groups = {
        str(group): {f"groups.{group}.datasets.{name}": str(name) for name in _as_dict(_as_dict(body).get("datasets"))}
        for group, body in _as_dict(content.get("groups")).items()
    }
    presets = _as_dict(content.get("presets"))
    mixtures = [
        (f"{group}-group" if group in presets else group, _build_mixture(t, root, members))
        for group, members in groups.items()
    ]
    for preset in presets:
        groups_key = f"presets.{preset}.groups"
        chosen = t.get_value(groups_key, to_str_list, [])
        if unknown := [group for group in chosen if group not in groups]:
            t.errors.append(f"{groups_key} names '{unknown[0]}', which is not a group. Correct the name.")
        members = {key: name for group in chosen for key, name in groups.get(group, {}).items()}
        if mixture := _build_mixture(t, root, members, f"presets.{preset}"):
            mixtures.append((preset, mixture))
            t.mark_mapped(groups_key, "groups")
        t.mark_not_needed(groups_key, why="the preset has no dataset left")
    if "all" not in groups and "all" not in presets:
        all_members = {key: name for members in groups.values() for key, name in members.items()}
        mixtures.append(("all", _build_mixture(t, root, all_members)))
    t.config["groups"] = {}
    added = {name: _add_group(t, name, mixture) for name, mixture in mixtures if mixture}
    t.mark_mapped("daos.mount_base", "datasets", "this folder is put before each path")
    t.mark_not_needed("*.description *.skip_reason *.modality", why="the value is only a comment")
    t.mark_not_needed("groups.*.samples groups.*.shards", why="samples and shards are counted from the tars")
    t.mark_not_needed("daos.*", why="the mounted folder is all that is read")
    if t.request.model:
        t.set_model("")
        t.set_target("task.kind", "multimodal", why="name the encoders with --set, such as task.image.model=NAME")
        why = "PRISM's default. For a preset, give --set data.datasets=NAME"
        t.set_target("data.datasets", [added.get("all", "all")], why=why)
        t.set_target("training.seed", 42)


def _add_group(t: ConfigTranslation, name: str, mixture: dict[str, float]) -> str:
    """Adds a Shardline group under a name that no dataset or other group has, and returns that name."""
    datasets, groups = t.config["datasets"], t.config["groups"]
    name = make_unique_name(f"{name}-group" if sanitize_name(name) in datasets else name, {*datasets, *groups})
    groups[name] = mixture
    return name


def _build_mixture(t: ConfigTranslation, root: str, members: dict[str, str], preset: str = "") -> dict[str, float]:
    """Adds the datasets in `members` (source key to name), and returns their weights. A `preset`'s overrides win."""
    mixture = {}
    for key, name in members.items():
        weight_keys, proportion_keys = f"{key}.weight", f"{key}.proportion"
        if preset:
            weight_keys = f"{preset}.weight_overrides.{name} {weight_keys}"
            proportion_keys = f"{preset}.proportion_overrides.{name} {proportion_keys}"
        is_skipped = t.get_value(f"{key}.skip", to_bool)
        if is_skipped or (weight := t.get_value(weight_keys, to_float, 1.0)) <= 0:
            unused = f"{key}.*" if is_skipped or not preset else weight_keys.split()[0]
            t.mark_not_needed(unused, why="the dataset is left out")
            continue
        path = os.path.join(root, t.get_value(f"{key}.path", default=name))
        mixture[_add_dataset(t, name, key, path, proportion_keys)] = weight
        t.mark_mapped(weight_keys, "groups", "the dataset's share of the samples, whatever its size")
        t.mark_not_needed(f"{key}.skip", why="the setting is switched off")
    return mixture


def _add_dataset(t: ConfigTranslation, name: str, key: str, path: str, proportion_keys: str) -> str:
    """Adds a WebDataset folder, and returns its name. A proportion below 1 keeps the first tars, as PRISM does."""
    folder = Path(t.use_dataset_override(name) or t.request.resolve_path(path))
    proportion = t.get_value(proportion_keys, to_float, 1.0)
    split_folders = find_split_folders(folder) if os.path.isdir(folder) else {}
    splits: dict[str, Any] = {"train": str(folder)}
    if "validation" in split_folders:
        splits["validation"] = str(folder)
    if is_subset := 0 < proportion < 1 and os.path.isdir(folder):
        tars = find_tars(split_folders.get("train", folder))
        splits["train"] = [str(tar) for tar in tars[: max(1, math.floor(len(tars) * proportion))]]
        name = f"{name}-{proportion:g}"
    dataset = {"format": "webdataset", "splits": splits}
    # Each group and preset adds its datasets again, so a name is taken only if it stands for other files.
    name = make_unique_name(name, {taken for taken, other in t.config["datasets"].items() if other != dataset})
    t.config["datasets"][name] = dataset
    if is_subset:
        t.mark_mapped(proportion_keys, f"datasets.{name}", "the first shards are named one by one")
    elif proportion != 1:
        t.mark_unsupported(proportion_keys, why="the first shards can be named only if the folder is on this disk")
    t.mark_not_needed(proportion_keys, why="all shards are used")
    t.mark_mapped(f"{key}.path", f"datasets.{name}")
    return name


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
