"""Chooses a few fixed sizes for a run's packed rows, and pads rows to them, so that torch.compile sees few shapes.

A packed row holds a micro-batch's samples end to end. The plan lists the samples of every step, and so the length of
every row is known before training starts.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch.nn import functional

from workflow_lib.batching.generator import Batch
from workflow_lib.batching.placement import Topology, assign_microbatches
from workflow_lib.batching.plan import Plan
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.arrays import Array
from workflow_lib.shards.cache import LETTER_CASE_IDS, TOKEN_TYPE_IDS

MAX_ROW_SIZES = 6
"""The most sizes that are chosen. Each costs one compilation."""
TARGET_PADDING = 0.03
"""No further size is added once padding is at most this share of the tokens."""
MAX_SURVEYED_STEPS, MAX_SURVEYED_SAMPLES = 2_000, 2_000_000
"""A plan with more steps or samples than this is judged from steps that are spread evenly over it."""
OVERFLOW_GROWTH = 1.25
"""A row that is longer than every size, in a step that was not surveyed, gets the largest times a power of this."""


def survey_rows(plan: Plan, first_step: int, topology: Topology, settings: BatchingSettings) -> list[list[Array]]:
    """Returns, for each surveyed step, the lengths of the samples in each micro-batch of every rank."""
    num_steps = plan.num_steps - first_step + 1
    count = min(num_steps, MAX_SURVEYED_STEPS, max(1, MAX_SURVEYED_SAMPLES * num_steps // len(plan.order)))
    steps = np.linspace(first_step, plan.num_steps, count).round().astype(int).tolist()
    return [
        [plan.lengths[samples] for rank in assign_microbatches(plan, step, topology, settings) for samples in rank]
        for step in steps
    ]


@dataclass(frozen=True)
class RowSizes:
    """Holds the sizes, in ascending order, that packed rows are padded to."""

    sizes: tuple[int, ...]
    max_length: int
    """The length of the run's longest sample, which attention takes as a fixed bound in place of each row's own."""
    padding: float
    """The padding that the sizes add to the surveyed rows, as a share of their tokens."""

    @classmethod
    def fit(cls, row_lengths: Sequence[int], max_length: int) -> Self:
        """Returns the fewest sizes that meet `TARGET_PADDING`, placed by dynamic programming to pad the least."""
        lengths = np.maximum(row_lengths, 1)
        multiple = max(8, 1 << max(0, int(lengths.max()).bit_length() - 8))  # aligned, and at most 256 candidates
        candidates, counts = np.unique(-(-lengths // multiple) * multiple, return_counts=True)
        below = counts.cumsum()
        # The tokens that the rows above the candidate i take, up to and including those of j, when all are padded to j.
        spans = np.where(candidates[:, None] < candidates, (below - below[:, None]) * candidates, np.inf)
        tokens, choices = below * candidates, [(size,) for size in candidates.tolist()]
        for _ in range(min(MAX_ROW_SIZES, len(candidates)) - 1):
            if tokens[-1] <= (1 + TARGET_PADDING) * lengths.sum():
                break
            totals = tokens[:, None] + spans
            choices = [(*choices[i], size) for i, size in zip(totals.argmin(0), candidates.tolist(), strict=True)]
            tokens = totals.min(0)
        return cls(choices[-1], max_length, float(tokens[-1] / lengths.sum() - 1))

    def round_up(self, length: int) -> int:
        """Returns the size that a row of this length is padded to."""
        size = self.sizes[min(bisect_left(self.sizes, length), len(self.sizes) - 1)]
        while size < length:
            size = -(-int(size * OVERFLOW_GROWTH) // 8) * 8
        return size

    def pad(self, batch: Batch, at_least: int = 0) -> Batch:
        """Returns a packed micro-batch of tensors with zeros after its samples. `lengths` does not list the padding."""
        length = batch["input_ids"].shape[1]
        names = batch.keys() & {"input_ids", "position_ids", TOKEN_TYPE_IDS, LETTER_CASE_IDS}
        extra = self.round_up(max(length, at_least)) - length
        return (
            batch | {name: functional.pad(batch[name], (0, extra)) for name in names} | {"max_length": self.max_length}
        )
