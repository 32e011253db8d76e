"""For `score`: finds the held-out records that a model, or one that it builds on, had among its training data."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from workflow_lib.core.files import list_dir
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.shards.checks import find_known_hashes
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.stats import GROUP_HASH_COL, INPUT_HASH_COL, RECORD_NUMBER_COL, Fingerprints
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.training.provenance import Provenance


def find_training_datasets(
    layout: ResultsLayout, provenance: Provenance, config_datasets: Mapping[str, bool]
) -> tuple[dict[str, bool], list[str]]:
    """Adds to the config's own datasets those of a base model that is a folder, or of a checkpoint that was resumed.

    Returns for each whether it dropped records, and apart from those the ancestors' datasets that are not here.
    """
    found, absent = dict(config_datasets), []
    for ancestor in list(provenance.lineage())[1:]:
        for data in ancestor.datasets:
            is_here = False
            with suppress(FileNotFoundError):
                is_here = Manifest.read(layout.manifest(data.name, TRAIN_SPLIT)).shards == data.shards
            if is_here:
                settings = ancestor.config["datasets"][data.name]
                drops = (
                    "drop" in (settings["leaks"], settings["duplicates"]) and layout.dropped_records(data.name).exists()
                )
                found[data.name] = found.get(data.name, True) and drops
            elif ancestor.run not in provenance.config["runs"].keys() - {provenance.run}:
                absent.append(f"{data.name} of {ancestor.identity}")
    return found, absent


def find_leaked_records(
    layout: ResultsLayout, held_out: DatasetSplit, drops_by_train_dataset: Mapping[str, bool]
) -> set[int]:
    """Returns their numbers in the split. `trained_on` says of each dataset whether it left records out of training."""
    own, leaked = np.concatenate(list(_load_fingerprints(layout, held_out.dataset, held_out.name))), set[int]()
    for dataset, drops in drops_by_train_dataset.items():
        dropped = np.load(layout.dropped_records(dataset)) if drops else np.empty(0)
        for part in _load_fingerprints(layout, dataset, TRAIN_SPLIT):
            trained = part[~np.isin(part[:, RECORD_NUMBER_COL], dropped)]
            # A group's name, such as a patient's number, means nothing in another dataset.
            for column in (INPUT_HASH_COL, GROUP_HASH_COL) if dataset == held_out.dataset else (INPUT_HASH_COL,):
                leaked.update(own[find_known_hashes(own[:, column], trained[:, column]), RECORD_NUMBER_COL].tolist())
    return leaked


def _load_fingerprints(layout: ResultsLayout, dataset: str, split: str) -> Iterator[Fingerprints]:
    folder = layout.dedup_hashes(dataset, split, 0).parent
    return map(np.load, list_dir(folder, lambda name: name.endswith(".fingerprints.npy")))
