"""For `score`: finds the held-out records that a run, or one that it builds on, had among its training data."""

from collections.abc import Iterator, Sequence

import numpy as np

from workflow_lib.core.layout import Layout
from workflow_lib.shards.census import GROUP, NUMBER, TEXT, Fingerprints
from workflow_lib.shards.checks import among
from workflow_lib.stages.jobs.data import Split


def leaked_records(layout: Layout, held_out: Split, trained_on: Sequence[Split], dropping: Sequence[str]) -> set[int]:
    """Returns their numbers in the split. The datasets in `dropping` left some records out of training."""
    own, leaked = np.concatenate(list(_parts(layout, held_out))), set[int]()
    for split in trained_on:
        dropped = np.load(layout.dropped(split.dataset)) if split.dataset in dropping else np.empty(0)
        for part in _parts(layout, split):
            trained = part[~np.isin(part[:, NUMBER], dropped)]
            # A group's name, such as a patient's number, means nothing in another dataset.
            for column in (TEXT, GROUP) if split.dataset == held_out.dataset else (TEXT,):
                leaked.update(own[among(own[:, column], trained[:, column]), NUMBER].tolist())
    return leaked


def _parts(layout: Layout, split: Split) -> Iterator[Fingerprints]:
    return (np.load(layout.fingerprints(split.dataset, split.name, part)) for part in range(split.parts))
