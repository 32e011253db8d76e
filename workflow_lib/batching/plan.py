"""The plan: which samples make up every optimizer step of a run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np

from workflow_lib.batching import order as ordering
from workflow_lib.batching.settings import StepRule
from workflow_lib.shards.cache import TARGETS, Array, CacheReader


@dataclass(frozen=True)
class Corpus:
    """All that planning needs to know. Samples are numbered through the datasets in turn."""

    chunks: Sequence[Sequence[int]]
    """For each dataset, the samples in each of its chunks."""
    lengths: Array
    targets: Array
    weights: Sequence[float] | None = None

    @classmethod
    def of(cls, readers: Sequence[CacheReader], weights: Sequence[float] | None) -> Self:
        nothing = np.empty(0, dtype=np.int32)
        return cls(
            chunks=[[chunk.samples for chunk in reader.cache.chunks] for reader in readers],
            lengths=np.concatenate([nothing, *(reader.lengths() for reader in readers)]),
            targets=np.concatenate([nothing, *(reader.values(TARGETS) for reader in readers)]),
            weights=weights,
        )

    @property
    def sizes(self) -> list[int]:
        return [sum(chunks) for chunks in self.chunks]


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


def make_plan(
    corpus: Corpus, rule: StepRule, seed: int, *, epochs: int | None = 1, max_steps: int | None = None
) -> Plan:
    """With `max_steps`, as many epochs as that takes. No step crosses an epoch."""
    block_bounds, block_lanes = ordering.deal_blocks(corpus.chunks, rule.lanes, seed)
    per_epoch = sum(corpus.sizes)
    starts = np.arange(0, per_epoch, rule.size)
    steps = (epochs or 0) * len(starts) if max_steps is None else max_steps
    epochs = -(-steps // len(starts)) if steps else 0

    lane_of = np.repeat(block_lanes.astype(np.int32), np.diff(block_bounds))
    order = np.empty(epochs * per_epoch, dtype=np.uint32 if per_epoch < 2**32 else np.int64)
    for epoch in range(epochs):
        arranged = arrange(_draws(corpus, seed, epoch), corpus, rule, lane_of, seed, epoch)
        order[epoch * per_epoch : (epoch + 1) * per_epoch] = arranged
    step_bounds = np.append(np.add.outer(np.arange(epochs) * per_epoch, starts), len(order))[: steps + 1]
    epoch_ends = np.arange(1, epochs + 1) * len(starts)
    return Plan(
        order=order[: step_bounds[-1]],
        step_bounds=step_bounds,
        epoch_ends=epoch_ends[epoch_ends <= steps],
        lengths=corpus.lengths,
        targets=corpus.targets,
        block_bounds=block_bounds,
        block_lanes=block_lanes,
        earlier_visits=np.zeros(1, dtype=np.int64),
    )


def _draws(corpus: Corpus, seed: int, epoch: int) -> list[Array]:
    quotas = enumerate(ordering.epoch_quotas(corpus.sizes, corpus.weights))
    return [ordering.draw(corpus.sizes[dataset], quota, seed, epoch, dataset) for dataset, quota in quotas]


def arrange(draws: list[Array], corpus: Corpus, rule: StepRule, lane_of: Array, seed: int, epoch: int) -> Array:
    """An epoch's order, from its draw of each dataset."""
    firsts = accumulate(corpus.sizes, initial=0)
    order = ordering.interleave([first + draw for first, draw in zip(firsts, draws, strict=False)])
    if rule.lanes > 1:
        order = ordering.spread_lanes(order, lane_of[order], rule.lanes)
    if rule.bucketed:
        order = ordering.bucket(order, lane_of[order], corpus.lengths, rule, seed, epoch)
    return order
