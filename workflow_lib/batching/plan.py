"""The plan: which samples make up every optimizer step of a run."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, count
from pathlib import Path
from typing import Self

import numpy as np

from workflow_lib.batching import order as ordering
from workflow_lib.batching.settings import StepRule
from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.cache import TARGETS
from workflow_lib.shards.cache_reader import CacheReader

COUNTED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Corpus:
    """All that planning needs to know. Samples are numbered through the datasets in turn."""

    chunks: Sequence[Sequence[int]]
    """For each dataset, the samples in each of its chunks."""
    lengths: Array
    targets: Array
    quotas: Sequence[int] | None = None
    """The samples that each dataset gives to an epoch. By default, each of its own once."""
    subsets: Sequence[int] | None = None
    """The size of each dataset's fixed subset, from which all epochs draw. By default, the whole dataset."""

    @classmethod
    def of(
        cls, readers: Sequence[CacheReader], quotas: Sequence[int] | None, subsets: Sequence[int] | None = None
    ) -> Self:
        nothing = np.empty(0, dtype=np.int32)
        return cls(
            chunks=[[chunk.samples for chunk in reader.cache.chunks] for reader in readers],
            lengths=np.concatenate([nothing, *(reader.lengths() for reader in readers)]),
            targets=np.concatenate([nothing, *(reader.values(TARGETS) for reader in readers)]),
            quotas=quotas,
            subsets=subsets,
        )

    @property
    def sizes(self) -> list[int]:
        return [sum(chunks) for chunks in self.chunks]

    @property
    def epoch(self) -> list[int]:
        return list(self.quotas or self.sizes)


@dataclass(frozen=True)
class Plan:
    order: Array
    step_bounds: Array
    """Step n, counted from 1, is `order[step_bounds[n - 1]:step_bounds[n]]`."""
    epoch_ends: Array
    """The last step of each whole epoch."""
    lengths: Array
    targets: Array
    block_bounds: Array
    block_lanes: Array
    earlier_visits: Array
    """How often each sample had come up in the plans that this one continues. Otherwise a single zero."""

    @property
    def steps(self) -> int:
        return len(self.step_bounds) - 1

    def samples(self, step: int) -> Array:
        return self.order[self.step_bounds[step - 1] : self.step_bounds[step]]

    def blocks_of(self, samples: Array) -> Array:
        return np.searchsorted(self.block_bounds, samples, side="right") - 1

    def lanes_of(self, samples: Array) -> Array:
        return np.asarray(self.block_lanes[self.blocks_of(samples)])

    def sum_per_step(self, per_sample: Array) -> Array:
        return np.diff(np.append(0, np.cumsum(per_sample[self.order], dtype=np.int64))[self.step_bounds])

    def consumed(self, step: int, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """The samples and tokens that each dataset has given by the end of a step."""
        totals, ends = np.zeros((2, len(sizes)), dtype=np.int64), np.cumsum(sizes)
        done = self.order[: self.step_bounds[step]]
        for start in range(0, len(done), COUNTED_AT_ONCE):
            samples = done[start : start + COUNTED_AT_ONCE]
            datasets = np.searchsorted(ends, samples, side="right")
            totals[0] += np.bincount(datasets, minlength=len(sizes))
            totals[1] += np.bincount(datasets, self.lengths[samples], len(sizes)).astype(np.int64)
        return [(samples, tokens) for samples, tokens in totals.T.tolist()]

    @cached_property
    def digest(self) -> str:
        """Of the steps alone. It reads the whole order, so ranks take it from the run's record."""
        digest = hashlib.sha256()
        for array in (self.order, self.step_bounds):
            digest.update(np.ascontiguousarray(array, dtype="<i8").data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        for field in fields(self):
            np.save(folder / f"{field.name}.npy", getattr(self, field.name))

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Memory-mapped: a rank reads only the steps that it reaches."""
        return cls(*(np.asarray(np.load(folder / f"{field.name}.npy", mmap_mode="r")) for field in fields(cls)))


Draws = Iterable[tuple[int, list[Array]]]
"""Each epoch's number, and its samples from each dataset."""


def make_plan(
    corpus: Corpus, rule: StepRule, seed: int, *, epochs: int | None = 1, max_steps: int | None = None
) -> Plan:
    """With `max_steps`, as many epochs as that takes. No step crosses an epoch."""
    datasets = list(enumerate(zip(corpus.sizes, corpus.epoch, corpus.subsets or corpus.sizes, strict=True)))
    draws = (
        (
            epoch,
            [ordering.draw(size, quota, seed, epoch, dataset, subset) for dataset, (size, quota, subset) in datasets],
        )
        for epoch in count()
    )
    return lay_out(draws, corpus, rule, seed, epochs, max_steps)


def lay_out(
    draws: Draws,
    corpus: Corpus,
    rule: StepRule,
    seed: int,
    epochs: int | None,
    max_steps: int | None,
    empty_steps: int = 0,
    earlier_ends: Sequence[int] = (),
) -> Plan:
    block_bounds, block_lanes = ordering.deal_blocks(corpus.chunks, rule.lanes, seed)
    lane_of = np.repeat(block_lanes.astype(np.int32), np.diff(block_bounds))
    orders = [np.empty(0, dtype=np.uint32 if len(corpus.lengths) < 2**32 else np.int64)]
    sizes, ends, steps = [np.zeros(empty_steps, dtype=np.int64)], list(earlier_ends), empty_steps
    for epoch, drawn in draws:
        if (epoch >= (epochs or 0)) if max_steps is None else (steps >= max_steps):
            break
        order, step_sizes = _arrange(drawn, corpus, rule, lane_of, seed, epoch)
        if not len(order) and sum(map(len, drawn)) >= sum(corpus.epoch):
            raise ShardlineError("batching.drop_last leaves nothing: an epoch is less than one step. Lower the batch.")
        orders.append(order.astype(orders[0].dtype))
        sizes.append(step_sizes)
        ends.append(steps := steps + len(step_sizes))
    step_bounds = np.append(0, np.cumsum(np.concatenate(sizes)[:max_steps]))
    return Plan(
        order=np.concatenate(orders)[: step_bounds[-1]],
        step_bounds=step_bounds,
        epoch_ends=np.array([end for end in ends if end < len(step_bounds)], dtype=np.int64),
        lengths=corpus.lengths,
        targets=corpus.targets,
        block_bounds=block_bounds,
        block_lanes=block_lanes,
        earlier_visits=np.zeros(1, dtype=np.int64),
    )


def _arrange(
    draws: list[Array], corpus: Corpus, rule: StepRule, lane_of: Array, seed: int, epoch: int
) -> tuple[Array, Array]:
    """An epoch's order, and the sizes of its steps."""
    firsts = accumulate(corpus.sizes, initial=0)
    order = ordering.interleave([first + draw for first, draw in zip(firsts, draws, strict=False)])
    if rule.lanes > 1:
        order = ordering.spread_lanes(order, lane_of[order], rule.lanes)
    if rule.drop_last and len(order):  # before bucketing, or it would always be the longest that are dropped
        order = ordering.without_short_step(order, corpus.lengths, rule)
    if rule.bucketed and len(order):
        return ordering.bucket(order, lane_of[order], corpus.lengths, rule, seed, epoch)
    return order, ordering.cut_steps(corpus.lengths[order], rule)
