"""For `score`: finds the held-out records that a model, or one that it builds on, had among its training data."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from workflow_lib.core.files import children
from workflow_lib.core.layout import Layout
from workflow_lib.formats.base import TRAIN
from workflow_lib.shards.census import GROUP, NUMBER, TEXT, Fingerprints
from workflow_lib.shards.checks import among
from workflow_lib.shards.manifest import Manifest
from workflow_lib.stages.jobs.data import Split
from workflow_lib.training.provenance import Provenance


def training_datasets(layout: Layout, made: Provenance, own: Mapping[str, bool]) -> tuple[dict[str, bool], list[str]]:
    """Adds to the config's own datasets those of a base model that is a folder, or of a checkpoint that was resumed.

    Returns for each whether it dropped records, and apart from those the ancestors' datasets that are not here.
    """
    found, absent = dict(own), []
    for ancestor in list(made.lineage())[1:]:
        for data in ancestor.datasets:
            is_here = False
            with suppress(FileNotFoundError):
                is_here = Manifest.read(layout.manifest(data.name, TRAIN)).shards == data.shards
            if is_here:
                settings = ancestor.config["datasets"][data.name]
                drops = "drop" in (settings["leaks"], settings["duplicates"]) and layout.dropped(data.name).exists()
                found[data.name] = found.get(data.name, True) and drops
            elif ancestor.run not in made.config["runs"].keys() - {made.run}:
                absent.append(f"{data.name} of {ancestor.identity}")
    return found, absent


def leaked_records(layout: Layout, held_out: Split, trained_on: Mapping[str, bool]) -> set[int]:
    """Returns their numbers in the split. `trained_on` says of each dataset whether it left records out of training."""
    own, leaked = np.concatenate(list(_parts(layout, held_out.dataset, held_out.name))), set[int]()
    for dataset, drops in trained_on.items():
        dropped = np.load(layout.dropped(dataset)) if drops else np.empty(0)
        for part in _parts(layout, dataset, TRAIN):
            trained = part[~np.isin(part[:, NUMBER], dropped)]
            # A group's name, such as a patient's number, means nothing in another dataset.
            for column in (TEXT, GROUP) if dataset == held_out.dataset else (TEXT,):
                leaked.update(own[among(own[:, column], trained[:, column]), NUMBER].tolist())
    return leaked


def _parts(layout: Layout, dataset: str, split: str) -> Iterator[Fingerprints]:
    folder = layout.fingerprints(dataset, split, 0).parent
    return map(np.load, children(folder, lambda name: name.endswith(".fingerprints.npy")))
