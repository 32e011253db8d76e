"""Chooses the splits of a new project's dataset: by the files' names, or else by dividing the records."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import permutations
from pathlib import Path

from workflow_lib.core.content import LabelledText
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.formats.archived import describe_unread, group_by_split, unpack_data
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.formats.detection import is_shard
from workflow_lib.formats.generated_splits import DEFAULT_SPLITS, assign_split
from workflow_lib.formats.rows.spreadsheet import list_sheet_names
from workflow_lib.formats.source_splits import find_split_name
from workflow_lib.sources.archives import is_archive
from workflow_lib.sources.patterns import describe_missing_path

_SHARES = ((8, 1, 1), (6, 2, 2), (4, 3, 3), (8, 0, 2), (7, 0, 3), (6, 0, 4), (5, 0, 5), (9, 0, 1), (4, 0, 6), (3, 0, 7))
"""The shares of the train, validation and test splits, best first. Only tiny files need the later ones."""


def assign_files(paths: Sequence[Path], notes: list[str]) -> dict[str, list[Path]]:
    """Returns the files of each split. If the names do not tell several splits apart, all files are the train split.

    `notes` gets a line for each folder that has files which are not read.
    """
    if missing := [path for path in paths if not path.exists()]:
        raise ShardlineError(describe_missing_path(missing[0]))
    groups: dict[str | None, list[Path]] = {}
    for path in paths:
        for split, sources in _split_source(path, notes).items():
            groups.setdefault(split, []).extend(sources)
    if len(groups) == 1:
        return {TRAIN_SPLIT: list(paths)}
    if unnamed := groups.pop(None, []):
        if TRAIN_SPLIT in groups:
            raise ShardlineError(f"The name of {unnamed[0]} does not say its split. Put train, dev or test into it.")
        groups[TRAIN_SPLIT] = unnamed
    if TRAIN_SPLIT not in groups:
        raise ShardlineError("None of the files is for training. Put `train` into the name of one.")
    return {split: groups[split] for split in DEFAULT_SPLITS if split in groups}


def _split_source(path: Path, notes: list[str]) -> dict[str | None, list[Path]]:
    """Looks inside a folder, an archive or a workbook for several splits. The last two give each split its own part."""
    inside: dict[str | None, list[Path]] = group_by_split(path) if path.is_dir() else {}
    if is_archive(path, path.name) and not is_shard(path):
        with tempfile.TemporaryDirectory() as folder:
            inside = {split: [path] for split in group_by_split(unpack_data(path, str(path), Path(folder))[0])}
    elif path.suffix.lower() == ".xlsx":
        inside = {find_split_name(sheet): [path] for sheet in list_sheet_names(path)}
    unnamed = inside.pop(None, [])
    if len(inside) < 2:
        return {find_split_name(path.name): [path]}
    notes += describe_unread(str(path), [str(entry.relative_to(path)) for entry in unnamed if entry != path])
    return inside


def choose_ratios(records: Sequence[Record]) -> dict[str, float] | None:
    """Returns a `divide` that leaves no split empty and lets the held-out ones be scored, or None if there is none."""
    keys = [record.group or record.content.input_key for record in records]
    for needs_labels in (any(record.content.labels for record in records), False):
        for ratios in _iter_ratios():
            labels: dict[str, set[str]] = {}
            for key, record in zip(keys, records, strict=True):
                labels.setdefault(assign_split(key, ratios), set()).update(record.content.labels)
            if len(labels) == len(ratios) and _can_be_scored(labels, records, needs_labels):
                return ratios
    return None


def _iter_ratios() -> Iterator[dict[str, float]]:
    """Yields each of `_SHARES` in every order, since the order decides which records a split gets."""
    for shares in _SHARES:
        yield from map(dict, permutations((split, n) for split, n in zip(DEFAULT_SPLITS, shares, strict=True) if n))


def _can_be_scored(labels: dict[str, set[str]], records: Sequence[Record], needs_labels: bool) -> bool:
    train, held_out = labels[TRAIN_SPLIT], [found for split, found in labels.items() if split != TRAIN_SPLIT]
    if isinstance(records[0].content, LabelledText):
        return len(train) > 1 and all(found <= train for found in held_out)
    return all((found & train) or not (found or needs_labels) for found in held_out)
