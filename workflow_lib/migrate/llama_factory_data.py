"""LLaMA-Factory's datasets: names in a `dataset_info.json`, or for v1 in a YAML list."""

import os
from pathlib import Path
from typing import Any

from workflow_lib.config.documents import Document, read_document
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.migrate.translation import Translation
from workflow_lib.migrate.values import names, real, text, whole

INFO = "dataset_info.json"
_COLUMNS = {
    **{name: name for name in ("prompt", "response", "history", "messages", "system", "tools", "chosen", "rejected")},
    "query": "input",
}
_TAGS = {"user_tag": "user", "assistant_tag": "assistant", "system_tag": "system", "observation_tag": "tool"}


def translate_datasets(t: Translation) -> bool:
    """Returns whether there is a validation split."""
    given = t.request.datasets.get("")
    has_info = given and os.path.isfile(os.path.join(given, INFO))
    folder = str(t.asset("") if has_info else t.request.locate(t.value("dataset_dir", default="data")))
    trained, scored = t.value("dataset", names, []), t.value("eval_dataset", names, [])
    if given and not has_info:
        trained = trained if len(trained) == 1 else ["data"]
    info, blend = _read_info(Path(folder, INFO)), dict[str, Any]()
    for name in trained:
        source, settings = _entry(t, name, info, folder)
        share = t.value("val_size", real, 0)
        divide = {"train": 1 - share, "validation": share} if 0 < share < 1 else None
        sources = f"dataset dataset_dir {'val_size' * bool(divide)} {settings.pop('sources')}"
        added = t.add_dataset(name, {"train": source}, sources, len(trained) == 1, divide=divide, **settings)
        cap = t.value(keys := f"max_samples {INFO}.{name}.num_samples", whole)
        blend[added] = {"max_samples": cap} if cap else {}
        t.account(keys, "data.datasets", "a fixed random subset, where LLaMA-Factory keeps the first")
    t.unless("val_size", (0,), "a split is a share, not a count. Give one below 1")
    if not blend:
        return False
    first = t.config["datasets"][next(iter(blend))]
    for number, name in enumerate(scored):
        source, settings = _entry(t, name, info, folder)
        sources = f"eval_dataset {settings.pop('sources')}"
        if (
            not number
            and not first.get("divide")
            and all(first.get(key) == (value or None) for key, value in settings.items() if key != "format")
        ):
            first["splits"].setdefault("validation", t.asset(name) or source)
            t.account(sources, f"datasets.{next(iter(blend))}")
        else:
            added = t.add_dataset(
                f"{name}-held-out", {"validation": t.asset(name) or source}, sources, False, **settings
            )
            t.put("data.evaluate_on", [*t.run.get("data", {}).get("evaluate_on", []), added], "eval_dataset")
    if t.value("mix_strategy", default="concat") != "concat":
        weights = t.value("interleave_probs", lambda value: list(map(real, names(value))), [1] * len(blend))
        for portion, weight in zip(blend.values(), weights, strict=False):
            portion["weight"] = weight
        t.account("mix_strategy interleave_probs", "data.datasets", "an epoch is as long as the datasets together")
    t.put("data.datasets", blend if any(blend.values()) else list(blend), "dataset")
    t.ignore("mix_strategy", why="datasets are shuffled together")
    return "validation" in first.get("divide", first["splits"])


def translate_v1_datasets(t: Translation) -> bool:
    listed = None if "" in t.request.datasets else t.value("train_dataset")
    path = t.request.locate(listed or "")
    if not path.endswith((".yaml", ".yml")) or not os.path.isfile(path):
        source = (
            path
            if not path or os.path.exists(path) or path.count("/") != 1 or "." in path
            else {"hub": path, "split": "train"}
        )
        t.put("data.datasets", [t.add_dataset("data", {"train": source}, "train_dataset")], "train_dataset")
        return False
    t.add_document(document := read_document(Path(path)), "train_dataset.")
    blend = {}
    for name in document.content:
        key = f"train_dataset.{name}"
        place = t.value(f"{key}.path", default="")
        is_local = t.value(f"{key}.source", default="hf_hub") == "local"
        source = place if is_local else {"hub": place, "split": t.value(f"{key}.split", default="train")}
        sources = " ".join(f"{key}.{each}" for each in ("path", "source", "split", "converter"))
        added = t.add_dataset(name, {"train": source}, sources, len(document.content) == 1)
        portion = {"max_samples": t.value(f"{key}.size", whole), "proportion": t.value(f"{key}.weight", real)}
        blend[added] = {what: value for what, value in portion.items() if value}
        t.account(
            f"{key}.size {key}.weight", "data.datasets", "drawn without replacement; a weight multiplies its own size"
        )
        t.ignore(f"{key}.streaming", why="conversion always streams")
    t.put("data.datasets", blend, "train_dataset")
    return False


def _read_info(path: Path) -> Document:
    try:
        content = parse_json(path.read_bytes()) if os.path.isfile(path) else {}
    except ValueError as error:
        raise ShardlineError(f"{path} is not JSON ({error}). Mend it.") from None
    return Document(content if isinstance(content, dict) else {}, {(): str(path)})


def _entry(t: Translation, name: str, info: Document, folder: str) -> tuple[Any, dict[str, Any]]:
    """Where it lies, and its dataset's settings."""
    if not isinstance(entry := info.content.get(name), dict):
        if not {name, "", "train"} & t.request.datasets.keys():
            t.blockers.append(
                f"'{name}' is in no {info.place(())}. Give --dataset {name}=PATH, or the folder of its {INFO}."
            )
        return name, {"sources": ""}
    key = f"{INFO}.{name}"
    if not t.keys(f"{key}.*"):
        t.add_document(Document(entry, info.places), f"{key}.")
    source: Any = os.path.join(folder, t.value(f"{key}.file_name", default=name))
    if hub := t.value(f"{key}.hf_hub_url"):
        subset = t.value(f"{key}.subset")
        source = {"hub": hub, "split": t.value(f"{key}.split", default="train")} | (
            {"config": subset} if subset else {}
        )
    is_text = t.run.get("task", {}).get("kind") == "causal_lm"
    columns = {"prompt": "text"} if is_text else _COLUMNS
    fields = {ours: column for theirs, ours in columns.items() if (column := t.value(f"{key}.columns.{theirs}", text))}
    roles = {word: role for tag, role in _TAGS.items() if (word := t.value(f"{key}.tags.{tag}")) and word != role}
    t.unless(
        f"{key}.tags.role_tag {key}.tags.content_tag",
        ("role", "from", "content", "value"),
        "messages need `role` or `from`, and `content` or `value`",
    )
    t.ignore(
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
        *(f"tags.{tag}" for tag in _TAGS),
    ]
    is_plain = isinstance(source, str) and source.endswith(".txt")
    settings = {"format": "text"} if is_plain else {"fields": fields, "roles": roles}
    return source, settings | {"sources": " ".join(f"{key}.{each}" for each in own)}
