"""Translates LLaMA-Factory's datasets, which are entries of a `dataset_info.json`, or in v1 of a YAML file.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

import os
from pathlib import Path
from typing import Any

from workflow_lib.config.yaml_documents import ConfigDocument, read_document
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate.converters import to_float, to_int, to_str_list
from workflow_lib.migrate.translation import ConfigTranslation, prefix_keys

DATASET_INFO = "dataset_info.json"
"""The file in which LLaMA-Factory describes its datasets, and the prefix of that file's keys in `t.settings`."""
_SAME_COLUMNS = ("prompt", "response", "history", "messages", "system", "tools", "chosen", "rejected")
_COLUMN_TO_FIELD = {name: name for name in _SAME_COLUMNS} | {"query": "input"}
_TAG_TO_ROLE = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system", "observation_tag": "tool"}


def translate_datasets(t: ConfigTranslation) -> bool:
    """Adds the datasets that `dataset` and `eval_dataset` name, and sets `data.datasets` to the training mixture.

    Returns whether the first training dataset has a validation split.
    """
    override = t.request.datasets.get("")
    has_info = override and os.path.isfile(os.path.join(override, DATASET_INFO))
    folder = t.use_dataset_override("") if has_info else None
    folder = folder or t.request.resolve_path(t.get_value("dataset_dir", default="data"))
    train_names, eval_names = t.get_value("dataset", to_str_list, []), t.get_value("eval_dataset", to_str_list, [])
    if override and not has_info and len(train_names) != 1:
        train_names = ["data"]
    info, mixture = _read_dataset_info(Path(folder, DATASET_INFO)), dict[str, Any]()
    for name in dict.fromkeys(train_names):
        source, settings, entry_keys = _translate_dataset_entry(t, name, info, folder)
        fraction = t.get_value("val_size", to_float, 0)
        divide = {"train": 1 - fraction, "validation": fraction} if 0 < fraction < 1 else None
        keys = f"dataset dataset_dir {'val_size' if divide else ''} {entry_keys}"
        added = t.add_dataset(name, {"train": source}, keys, len(train_names) == 1, divide=divide, **settings)
        keys = f"max_samples {DATASET_INFO}.{name}.num_samples"
        max_samples = t.get_value(keys, to_int)
        mixture[added] = {"max_samples": max_samples} if max_samples else {}
        t.mark_mapped(keys, "data.datasets", "a fixed random subset, where LLaMA-Factory keeps the first samples")
    t.support_only("val_size", (0,), "a split is a fraction, not a count. Give a value below 1")
    if not mixture:
        return False
    first_name = next(iter(mixture))
    first = t.config["datasets"][first_name]
    for index, name in enumerate(eval_names):
        source, settings, entry_keys = _translate_dataset_entry(t, name, info, folder)
        source, keys = t.use_dataset_override(name) or source, f"eval_dataset {entry_keys}"
        has_same_layout = all(first.get(key) == (value or None) for key, value in settings.items() if key != "format")
        if index == 0 and not first.get("divide") and has_same_layout:
            first["splits"].setdefault("validation", source)
            t.mark_mapped(keys, f"datasets.{first_name}")
        else:
            added = t.add_dataset(f"{name}-held-out", {"validation": source}, keys, is_only_dataset=False, **settings)
            t.set_target("data.evaluate_on", [*t.run.get("data", {}).get("evaluate_on", []), added], "eval_dataset")
    if t.get_value("mix_strategy", default="concat") != "concat":
        equal = [1] * len(mixture)
        weights = t.get_value("interleave_probs", lambda value: list(map(to_float, to_str_list(value))), equal)
        for entry, weight in zip(mixture.values(), weights, strict=False):
            entry["weight"] = weight
        t.mark_mapped("mix_strategy interleave_probs", "data.datasets", "an epoch is as long as the datasets together")
    t.set_target("data.datasets", mixture if any(mixture.values()) else list(mixture), "dataset")
    t.mark_not_needed("mix_strategy", why="datasets are shuffled together")
    return t.has_validation_split(first_name)


def translate_v1_datasets(t: ConfigTranslation) -> bool:
    """Adds the data that v1's `train_dataset` names: a path, a hub id, or a YAML file that lists datasets.

    Returns whether there is a validation split, like `translate_datasets`. For v1 that is always False.
    """
    value = None if "" in t.request.datasets else t.get_value("train_dataset")
    path = t.request.resolve_path(value or "")
    if not path.endswith((".yaml", ".yml")) or not os.path.isfile(path):
        is_hub_id = path.count("/") == 1 and "." not in path and not os.path.exists(path)
        source = {"hub": path, "split": "train"} if is_hub_id else path
        t.set_target("data.datasets", [t.add_dataset("data", {"train": source}, "train_dataset")], "train_dataset")
        return False
    document, mixture = read_document(Path(path)), {}
    t.add_document(document, "train_dataset.")
    for name in document.content:
        key = f"train_dataset.{name}"
        path = t.get_value(f"{key}.path", default="")
        is_local = t.get_value(f"{key}.source", default="hf_hub") == "local"
        source = path if is_local else {"hub": path, "split": t.get_value(f"{key}.split", default="train")}
        keys = prefix_keys(key, "path source split converter")
        added = t.add_dataset(name, {"train": source}, keys, len(document.content) == 1)
        size, weight = t.get_value(f"{key}.size", to_int), t.get_value(f"{key}.weight", to_float)
        mixture[added] = {field: number for field, number in (("max_samples", size), ("proportion", weight)) if number}
        why = "drawn without replacement; a weight multiplies the dataset's size"
        t.mark_mapped(f"{key}.size {key}.weight", "data.datasets", why)
        t.mark_not_needed(f"{key}.streaming", why="conversion always streams")
    t.set_target("data.datasets", mixture, "train_dataset")
    return False


def check_message_tags(t: ConfigTranslation, prefix: str) -> None:
    """Marks `role_tag` and `content_tag` under `prefix` as unsupported, unless Shardline reads the keys they name.

    In the source, those two settings name the keys under which a chat message has its role and its text.
    """
    why = "messages need `role` or `from`, and `content` or `value`"
    t.support_only(prefix_keys(prefix, "role_tag content_tag"), ("role", "from", "content", "value"), why)


def _read_dataset_info(path: Path) -> ConfigDocument:
    try:
        content = parse_json(path.read_bytes()) if os.path.isfile(path) else {}
    except ValueError as error:
        raise ShardlineError(f"{path} is not JSON ({error}). Correct the file.") from None
    return ConfigDocument(content if isinstance(content, dict) else {}, {(): str(path)})


def _translate_dataset_entry(
    t: ConfigTranslation, name: str, info: ConfigDocument, folder: str
) -> tuple[Any, dict[str, Any], str]:
    """Returns an entry's path or hub reference, the Shardline dataset's settings, and the source keys behind both."""
    if not isinstance(entry := info.content.get(name), dict):
        if not {name, "", "train"} & t.request.datasets.keys():
            fix = f"Give --dataset {name}=PATH, or the folder of the {DATASET_INFO} that lists the dataset."
            t.errors.append(f"'{name}' is not listed in {info.locate(())}. {fix}")
        return name, {}, ""
    key = f"{DATASET_INFO}.{name}"
    if not t.match_keys(f"{key}.*"):
        t.add_document(ConfigDocument(entry, info.locations), f"{key}.")
    source: Any = os.path.join(folder, t.get_value(f"{key}.file_name", default=name))
    if hub := t.get_value(f"{key}.hf_hub_url"):
        source = {"hub": hub, "split": t.get_value(f"{key}.split", default="train")}
        if subset := t.get_value(f"{key}.subset"):
            source["config"] = subset
    columns = {"prompt": "text"} if t.run.get("task", {}).get("kind") == "causal_lm" else _COLUMN_TO_FIELD
    fields = {field: value for column, field in columns.items() if (value := t.get_value(f"{key}.columns.{column}"))}
    words = {role: t.get_value(f"{key}.tags.{tag}") for tag, role in _TAG_TO_ROLE.items()}
    roles = {word: role for role, word in words.items() if word and word != role}
    check_message_tags(t, f"{key}.tags")
    why = "the data is fetched from one place, and identified by its sha256"
    t.mark_not_needed(prefix_keys(key, "ms_hub_url om_hub_url file_sha1"), why=why)
    keys = [prefix_keys(key, "file_name hf_hub_url subset split formatting ranking")]
    keys += [f"{key}.columns.{column}" for column in columns] + [f"{key}.tags.{tag}" for tag in _TAG_TO_ROLE]
    if isinstance(source, str) and source.endswith(".txt"):
        return source, {"format": "text"}, " ".join(keys)
    return source, {"fields": fields, "roles": roles}, " ".join(keys)
