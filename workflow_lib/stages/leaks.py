"""Finds leaks for the `score` stage: held-out records that were in the training data of a model or its ancestors.

A record's group, such as a patient, marks records that belong together. Dropped records are the duplicates and leaks
that validation left out of a train split.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.shards.duplicates import find_known_hashes
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.pieces import PieceFiles, compute_offsets, read_pieces
from workflow_lib.shards.stats import GROUP_HASH_COL, INPUT_HASH_COL, RECORD_NUMBER_COL, Fingerprints, RecordHashes
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.training.provenance import Provenance


class TrainingDatasets(NamedTuple):
    """Lists the datasets that a model or its ancestors trained on."""

    drops_by_dataset: dict[str, bool]
    """Maps each dataset that can be searched for leaks to whether its dropped records were left out of training."""
    missing: list[str]
    """Names, for a warning, each ancestor's dataset that cannot be searched, since its shards are not here."""


def find_training_datasets(
    layout: ResultsLayout, provenance: Provenance, config_datasets: Mapping[str, bool]
) -> TrainingDatasets:
    """Returns the datasets that a model or its ancestors trained on, and the ones whose shards are not in `layout`.

    `config_datasets` is `drops_by_dataset` as far as the config knows it. It is extended by the datasets of ancestors
    that the config does not define: a base model that is a folder, or a resumed checkpoint.
    """
    datasets, missing = dict(config_datasets), []
    for ancestor in list(provenance.lineage())[1:]:
        for data in ancestor.datasets:
            has_shards = False
            with suppress(FileNotFoundError):
                manifest = Manifest.read(layout.manifest(data.name, TRAIN_SPLIT))
                has_shards = manifest.shards == data.shards and manifest.format_version > 1  # with hashes by piece
            if has_shards:
                settings, dropped = ancestor.config["datasets"][data.name], layout.dropped_records(data.name)
                drops = "drop" in (settings["leaks"], settings["duplicates"]) and dropped.exists()
                datasets[data.name] = datasets.get(data.name, True) and drops
            elif ancestor.run not in provenance.config["runs"].keys() - {provenance.run}:
                missing.append(f"{data.name} of {ancestor.identity}")
    return TrainingDatasets(datasets, missing)


def find_leaked_records(layout: ResultsLayout, held_out: DatasetSplit, train_datasets: Mapping[str, bool]) -> set[int]:
    """Returns the indices of the records in `held_out` whose input or group also occurs in the training data.

    Near copies count too, if `held_out` is of a training dataset that sets `similarity`.

    `train_datasets` maps each training dataset to whether its dropped records were left out of training.
    """
    rows, leaked = np.concatenate(list(_load_fingerprints(layout, held_out.dataset, held_out.name))), set[int]()
    for dataset, drops in train_datasets.items():
        dropped = np.load(layout.dropped_records(dataset)) if drops else np.empty(0)
        for part in _load_fingerprints(layout, dataset, TRAIN_SPLIT):
            trained = part[~np.isin(part[:, RECORD_NUMBER_COL], dropped)]
            # A group's name, such as a patient's number, means nothing in another dataset.
            for column in (INPUT_HASH_COL, GROUP_HASH_COL) if dataset == held_out.dataset else (INPUT_HASH_COL,):
                leaked.update(rows[find_known_hashes(rows[:, column], trained[:, column]), RECORD_NUMBER_COL].tolist())
        if dataset == held_out.dataset and layout.near_copies(dataset).exists():
            leaked.update(_read_near_copies(layout.near_copies(dataset), held_out.name, dropped))
    return leaked


def _read_near_copies(path: Path, split: str, dropped: Array) -> list[int]:
    """Returns the records of a held-out split that nearly copy, or are inside, a record that was trained on."""
    from pyarrow import parquet

    filters = [("split", "=", split), ("other_split", "=", TRAIN_SPLIT)]
    pairs = parquet.read_table(path, columns=["record", "other_record"], filters=filters)
    return list(pairs["record"].to_numpy()[~np.isin(pairs["other_record"].to_numpy(), dropped)].tolist())


def _load_fingerprints(layout: ResultsLayout, dataset: str, split: str) -> Iterator[Fingerprints]:
    """Yields the tables of hashes that `validate_part` wrote for a split, with the records' numbers in the split.

    Every part's manifest is current: the `manifest` stage deletes those of the extra parts when `parts` is lowered.
    """
    parts = takewhile(Path.exists, (layout.converted_part(dataset, split, part) for part in count()))
    pieces, folder = read_pieces(parts), layout.shards_dir(dataset, split)
    for piece, offsets in zip(pieces, compute_offsets(pieces), strict=True):
        yield from RecordHashes(PieceFiles.locate(folder, piece.name).fingerprints, None, offsets).iter_fingerprints()
