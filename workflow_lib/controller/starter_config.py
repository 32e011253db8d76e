"""Writes a new project's config from the user's files, for `shardline init --from`."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from workflow_lib.controller.starter_splits import choose_ratios
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Finding
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.core.records import Record
from workflow_lib.formats.base import DOCUMENT_KEY, TRAIN_SPLIT, DatasetSettings
from workflow_lib.formats.generated_splits import assign_split
from workflow_lib.formats.split_reader import open_raw_source

MAX_RECORDS_READ = 100_000
"""How many records of each file are looked at. The workflow validates them all."""
MIN_GROUPS = 20
"""With this many documents of several records, `divide` keeps each document whole."""
BATCH_SIZE = 16
MIN_STEPS = 300
"""A small labelled dataset gets more epochs, up to `MAX_EPOCHS`, until its training has this many steps."""
MAX_EPOCHS = 20

_ENCODER, _DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"


class _Recipe(NamedTuple):
    run: str
    model: str
    task: dict[str, Any]
    learning_rate: float
    epochs: int = 3
    other_training: Mapping[str, Any] = {}


_RECIPES = {
    "tagged_text": _Recipe(
        "tagger",
        _ENCODER,
        {
            "kind": "ner",
            "decode_type": "span",
            "end_subword": "last",
            "word_dropout": 0.1,
            "letter_case": True,
            "adversarial_epsilon": 0.08,
        },
        3e-4,
        epochs=12,
        other_training={"head_learning_rate": 2e-3, "layer_decay": 0.8},
    ),
    "labelled_text": _Recipe("classifier", _ENCODER, {"kind": "classification"}, 1e-4),
    "text": _Recipe("lm", _DECODER, {"kind": "causal_lm"}, 1e-4, epochs=1),
    "example": _Recipe("writer", "google/flan-t5-small", {"kind": "seq2seq"}, 3e-4),
    "conversation": _Recipe("sft", f"{_DECODER}-Instruct", {"kind": "sft"}, 5e-5, epochs=2),
    "preference": _Recipe("dpo", f"{_DECODER}-Instruct", {"kind": "dpo"}, 5e-6, epochs=1),
    "images": _Recipe("captioner", _DECODER, {"kind": "multimodal", "image": {"model": "facebook/dinov2-small"}}, 1e-4),
    "series": _Recipe("describer", _DECODER, {"kind": "multimodal", "series": {}}, 1e-4),
    "graph": _Recipe("describer", _DECODER, {"kind": "multimodal", "graph": {}}, 1e-4),
}
"""A small model that trains on a laptop, for each kind of record."""


class StarterConfig(NamedTuple):
    """Holds the text of a config, and what the user should know of how it was chosen."""

    text: str
    notes: list[str]
    warnings: list[Finding]


def build_starter_config(
    folder: Path, splits: dict[str, list[Path]], settings: DatasetSettings, given: dict[str, Any]
) -> StarterConfig:
    """Returns the config for a project in `folder`. Raises if the files have errors.

    `splits` has each split's files, and `settings` read them. `given` has the settings that the user gave.
    """
    notes, warnings = list[str](), list[Finding]()
    records = {split: _read(settings.for_split(split), files, notes, warnings) for split, files in splits.items()}
    content = records[TRAIN_SPLIT][0].content
    if not (recipe := _RECIPES.get(content.kind)):
        raise ShardlineError(f"A run on {content.display_name} needs settings that no file shows. See config/examples.")

    sources = {split: [_locate(path, folder) for path in files] for split, files in splits.items()}
    dataset = {
        "format": settings.format,
        "splits": {name: files[0] if len(files) == 1 else files for name, files in sources.items()},
    }
    dataset |= {
        key: _locate(Path(value), folder) if key in ("tag_names", "labels") and isinstance(value, str) else value
        for key, value in given.items()
    }
    if len(splits) == 1:
        if "group_by" not in given and _has_long_documents(records[TRAIN_SPLIT]):
            dataset["group_by"] = DOCUMENT_KEY
            records[TRAIN_SPLIT] = _read(
                settings.model_copy(update={"group_by": DOCUMENT_KEY}), splits[TRAIN_SPLIT], [], []
            )
        if ratios := choose_ratios(records[TRAIN_SPLIT]):
            dataset["divide"] = ratios
            notes.append(
                f"`divide` makes the splits {join_with_and([f'{name} ({n}0%)' for name, n in ratios.items()])}."
            )
        else:
            notes.append("There are too few records to hold any out, so the model will not be scored.")
    else:
        notes += [f"{split}: {join_with_and(list(map(str, files)))}" for split, files in splits.items()]
    if labels := _list_labels_if_needed(records, dataset):
        dataset["labels"] = labels
        notes.append("`labels` lists every type, since the train split lacks some. The model cannot learn those.")

    steps = math.ceil(len(records[TRAIN_SPLIT]) / BATCH_SIZE)
    epochs = (
        min(max(recipe.epochs, math.ceil(MIN_STEPS / steps)), MAX_EPOCHS) if recipe.model == _ENCODER else recipe.epochs
    )
    run = {
        "model": {"name": recipe.model},
        "task": recipe.task,
        "data": {"datasets": ["mine"]},
        "batching": {"global_batch_size": BATCH_SIZE},
        "training": {"epochs": epochs, "learning_rate": recipe.learning_rate, **recipe.other_training},
    }
    length = format_count(epochs, "epoch")
    notes.append(f"The run `{recipe.run}` trains {recipe.model} for `{recipe.task['kind']}`, for {length}.")
    blocks = ({"datasets": {"mine": dataset}}, {"runs": {recipe.run: run}})
    texts = (
        yaml.safe_dump(block, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
        for block in blocks
    )
    header = "# `shardline options` lists every setting, and config/examples/ has configs for each task.\n"
    return StarterConfig("\n".join([header, *texts]), notes, warnings)


def _read(settings: DatasetSettings, paths: Sequence[Path], notes: list[str], warnings: list[Finding]) -> list[Record]:
    records: list[Record] = []
    for path in paths:
        reader, _ = open_raw_source(settings, path)
        records += islice(reader.iter_records(), MAX_RECORDS_READ)
        if errors := reader.findings.with_severity("error"):
            advice = "Nothing was written. To change how the files are read, give a setting as `--set KEY=VALUE`."
            raise ShardlineError("\n".join([*map(str, errors), advice]))
        notes += reader.notes
        warnings += reader.findings.with_severity("warning")
    return records


def _locate(path: Path, folder: Path) -> str:
    """Returns the path as the project's config names it: from the project's folder if it lies inside."""
    path, folder = Path(os.path.abspath(path)), Path(os.path.abspath(folder))
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _has_long_documents(records: Sequence[Record]) -> bool:
    documents = {record.document for record in records}
    return None not in documents and MIN_GROUPS <= len(documents) < len(records)


def _list_labels_if_needed(records: dict[str, list[Record]], dataset: dict[str, Any]) -> list[str] | None:
    """Returns all labels if a held-out split has one that the train split lacks, which validation would refuse."""
    train, ratios = records[TRAIN_SPLIT], dataset.get("divide")
    if ratios:
        train = [
            record for record in train if assign_split(record.group or record.content.input_key, ratios) == TRAIN_SPLIT
        ]
    everywhere = {label for split in records.values() for record in split for label in record.content.labels}
    is_needed = "labels" not in dataset and everywhere != {label for record in train for label in record.content.labels}
    return sorted(everywhere) if is_needed else None
