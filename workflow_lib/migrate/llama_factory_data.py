"""LLaMA-Factory's datasets: names in a `dataset_info.json`, or for v1 in a YAML list."""

import os
from pathlib import Path
from typing import Any

from workflow_lib.config.yaml_documents import ConfigDocument, read_document
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate.converters import to_float, to_int, to_str, to_str_list
from workflow_lib.migrate.translation import ConfigTranslation

DATASET_INFO = "dataset_info.json"
_COLUMNS = {
    **{name: name for name in ("prompt", "response", "history", "messages", "system", "tools", "chosen", "rejected")},
    "query": "input",
}
_ROLE_TAGS = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system", "observation_tag": "tool"}


def translate_datasets(t: ConfigTranslation) -> bool:
    """Returns whether there is a validation split."""
    given = t.request.datasets.get("")
    has_info = given and os.path.isfile(os.path.join(given, DATASET_INFO))
    folder = str(
        t.use_dataset_override("") if has_info else t.request.resolve_path(t.get_value("dataset_dir", default="data"))
    )
    trained, scored = t.get_value("dataset", to_str_list, []), t.get_value("eval_dataset", to_str_list, [])
    if given and not has_info:
        trained = trained if len(trained) == 1 else ["data"]
    info, blend = _read_dataset_info(Path(folder, DATASET_INFO)), dict[str, Any]()
    for name in trained:
        source, settings = _translate_dataset_entry(t, name, info, folder)
        share = t.get_value("val_size", to_float, 0)
        divide = {"train": 1 - share, "validation": share} if 0 < share < 1 else None
        sources = f"dataset dataset_dir {'val_size' * bool(divide)} {settings.pop('sources')}"
        added = t.add_dataset(name, {"train": source}, sources, len(trained) == 1, divide=divide, **settings)
        cap = t.get_value(keys := f"max_samples {DATASET_INFO}.{name}.num_samples", to_int)
        blend[added] = {"max_samples": cap} if cap else {}
        t.mark_mapped(keys, "data.datasets", "a fixed random subset, where LLaMA-Factory keeps the first")
    t.mark_unsupported_unless("val_size", (0,), "a split is a share, not a count. Give one below 1")
    if not blend:
        return False
    first = t.config["datasets"][next(iter(blend))]
    for number, name in enumerate(scored):
        source, settings = _translate_dataset_entry(t, name, info, folder)
        sources = f"eval_dataset {settings.pop('sources')}"
        if (
            not number
            and not first.get("divide")
            and all(first.get(key) == (value or None) for key, value in settings.items() if key != "format")
        ):
            first["splits"].setdefault("validation", t.use_dataset_override(name) or source)
            t.mark_mapped(sources, f"datasets.{next(iter(blend))}")
        else:
            added = t.add_dataset(
                f"{name}-held-out", {"validation": t.use_dataset_override(name) or source}, sources, False, **settings
            )
            t.set_target("data.evaluate_on", [*t.run.get("data", {}).get("evaluate_on", []), added], "eval_dataset")
    if t.get_value("mix_strategy", default="concat") != "concat":
        weights = t.get_value(
            "interleave_probs", lambda value: list(map(to_float, to_str_list(value))), [1] * len(blend)
        )
        for portion, weight in zip(blend.values(), weights, strict=False):
            portion["weight"] = weight
        t.mark_mapped("mix_strategy interleave_probs", "data.datasets", "an epoch is as long as the datasets together")
    t.set_target("data.datasets", blend if any(blend.values()) else list(blend), "dataset")
    t.mark_not_needed("mix_strategy", why="datasets are shuffled together")
    return "validation" in first.get("divide", first["splits"])


def translate_v1_datasets(t: ConfigTranslation) -> bool:
    listed = None if "" in t.request.datasets else t.get_value("train_dataset")
    path = t.request.resolve_path(listed or "")
    if not path.endswith((".yaml", ".yml")) or not os.path.isfile(path):
        source = (
            path
            if not path or os.path.exists(path) or path.count("/") != 1 or "." in path
            else {"hub": path, "split": "train"}
        )
        t.set_target("data.datasets", [t.add_dataset("data", {"train": source}, "train_dataset")], "train_dataset")
        return False
    t.add_document(document := read_document(Path(path)), "train_dataset.")
    blend = {}
    for name in document.content:
        key = f"train_dataset.{name}"
        place = t.get_value(f"{key}.path", default="")
        is_local = t.get_value(f"{key}.source", default="hf_hub") == "local"
        source = place if is_local else {"hub": place, "split": t.get_value(f"{key}.split", default="train")}
        sources = " ".join(f"{key}.{each}" for each in ("path", "source", "split", "converter"))
        added = t.add_dataset(name, {"train": source}, sources, len(document.content) == 1)
        portion = {
            "max_samples": t.get_value(f"{key}.size", to_int),
            "proportion": t.get_value(f"{key}.weight", to_float),
        }
        blend[added] = {what: value for what, value in portion.items() if value}
        t.mark_mapped(
            f"{key}.size {key}.weight", "data.datasets", "drawn without replacement; a weight multiplies its own size"
        )
        t.mark_not_needed(f"{key}.streaming", why="conversion always streams")
    t.set_target("data.datasets", blend, "train_dataset")
    return False


def _read_dataset_info(path: Path) -> ConfigDocument:
    try:
        content = parse_json(path.read_bytes()) if os.path.isfile(path) else {}
    except ValueError as error:
        raise ShardlineError(f"{path} is not JSON ({error}). Mend it.") from None
    return ConfigDocument(content if isinstance(content, dict) else {}, {(): str(path)})


def _translate_dataset_entry(
    t: ConfigTranslation, name: str, info: ConfigDocument, folder: str
) -> tuple[Any, dict[str, Any]]:
    """Where it lies, and its dataset's settings."""
    if not isinstance(entry := info.content.get(name), dict):
        if not {name, "", "train"} & t.request.datasets.keys():
            t.errors.append(
                f"'{name}' is in no {info.locate(())}. Give --dataset {name}=PATH, or the folder of its {DATASET_INFO}."
            )
        return name, {"sources": ""}
    key = f"{DATASET_INFO}.{name}"
    if not t.match_keys(f"{key}.*"):
        t.add_document(ConfigDocument(entry, info.locations), f"{key}.")
    source: Any = os.path.join(folder, t.get_value(f"{key}.file_name", default=name))
    if hub := t.get_value(f"{key}.hf_hub_url"):
        subset = t.get_value(f"{key}.subset")
        source = {"hub": hub, "split": t.get_value(f"{key}.split", default="train")} | (
            {"config": subset} if subset else {}
        )
    is_text = t.run.get("task", {}).get("kind") == "causal_lm"
    columns = {"prompt": "text"} if is_text else _COLUMNS
    fields = {
        ours: column for theirs, ours in columns.items() if (column := t.get_value(f"{key}.columns.{theirs}", to_str))
    }
    roles = {
        word: role for tag, role in _ROLE_TAGS.items() if (word := t.get_value(f"{key}.tags.{tag}")) and word != role
    }
    t.mark_unsupported_unless(
        f"{key}.tags.role_tag {key}.tags.content_tag",
        ("role", "from", "content", "value"),
        "messages need `role` or `from`, and `content` or `value`",
    )
    t.mark_not_needed(
        f"{key}.ms_hub_url {key}.om_hub_url {key}.file_sha1",
        why="the data is fetched from one place, and known by its sha256",
    )
    own = [
        "file_name",
        "hf_hub_url",
        "subset",
        "split",
        "formatting",
        "ranking",
        *(f"columns.{each}" for each in columns),
        *(f"tags.{tag}" for tag in _ROLE_TAGS),
    ]
    is_plain = isinstance(source, str) and source.endswith(".txt")
    settings = {"format": "text"} if is_plain else {"fields": fields, "roles": roles}
    return source, settings | {"sources": " ".join(f"{key}.{each}" for each in own)}
