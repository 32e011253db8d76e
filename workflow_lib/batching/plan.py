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
from workflow_lib.batching.settings import GlobalBatchSpec
from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.cache import NUM_TARGETS_FIELD
from workflow_lib.shards.cache_reader import CacheReader

COUNT_CHUNK_SIZE = 1 << 22


@dataclass(frozen=True)
class CorpusIndex:
    """All that planning needs to know. Samples are numbered through the datasets in turn."""

    chunk_sizes: Sequence[Sequence[int]]
    """For each dataset, the samples in each of its chunks."""
    lengths: Array
    target_counts: Array
    quotas: Sequence[int] | None = None
    """The samples that each dataset gives to an epoch. By default, each of its own once."""
    subset_sizes: Sequence[int] | None = None
    """The size of each dataset's fixed subset, from which all epochs draw. By default, the whole dataset."""

    @classmethod
    def from_readers(
        cls, readers: Sequence[CacheReader], quotas: Sequence[int] | None, subsets: Sequence[int] | None = None
    ) -> Self:
        nothing = np.empty(0, dtype=np.int32)
        return cls(
            chunk_sizes=[[chunk.samples for chunk in reader.cache.chunks] for reader in readers],
            lengths=np.concatenate([nothing, *(reader.read_lengths() for reader in readers)]),
            target_counts=np.concatenate([nothing, *(reader.read_values(NUM_TARGETS_FIELD) for reader in readers)]),
            quotas=quotas,
            subset_sizes=subsets,
        )

    @property
    def dataset_sizes(self) -> list[int]:
        return [sum(chunks) for chunks in self.chunk_sizes]

    @property
    def samples_per_epoch(self) -> list[int]:
        return list(self.quotas or self.dataset_sizes)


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
    def num_steps(self) -> int:
        return len(self.step_bounds) - 1

    def step_samples(self, step: int) -> Array:
        return self.order[self.step_bounds[step - 1] : self.step_bounds[step]]

    def sample_blocks(self, samples: Array) -> Array:
        return np.searchsorted(self.block_bounds, samples, side="right") - 1

    def sample_lanes(self, samples: Array) -> Array:
        return np.asarray(self.block_lanes[self.sample_blocks(samples)])

    def sum_per_step(self, per_sample: Array) -> Array:
        return np.diff(np.append(0, np.cumsum(per_sample[self.order], dtype=np.int64))[self.step_bounds])

    def count_consumed(self, step: int, dataset_sizes: Sequence[int]) -> list[tuple[int, int]]:
        """The samples and tokens that each dataset has given by the end of a step."""
        totals, ends = np.zeros((2, len(dataset_sizes)), dtype=np.int64), np.cumsum(dataset_sizes)
        done = self.order[: self.step_bounds[step]]
        for start in range(0, len(done), COUNT_CHUNK_SIZE):
            samples = done[start : start + COUNT_CHUNK_SIZE]
            datasets = np.searchsorted(ends, samples, side="right")
            totals[0] += np.bincount(datasets, minlength=len(dataset_sizes))
            totals[1] += np.bincount(datasets, self.lengths[samples], len(dataset_sizes)).astype(np.int64)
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
    def load(cls, folder: Path) -> Self:
        """Memory-mapped: a rank reads only the steps that it reaches."""
        return cls(*(np.asarray(np.load(folder / f"{field.name}.npy", mmap_mode="r")) for field in fields(cls)))


EpochDraws = Iterable[tuple[int, list[Array]]]
"""Each epoch's number, and its samples from each dataset."""


def make_plan(
    corpus: CorpusIndex, batch_spec: GlobalBatchSpec, seed: int, *, epochs: int | None = 1, max_steps: int | None = None
) -> Plan:
    """With `max_steps`, as many epochs as that takes. No step crosses an epoch."""
    datasets = list(
        enumerate(
            zip(
                corpus.dataset_sizes, corpus.samples_per_epoch, corpus.subset_sizes or corpus.dataset_sizes, strict=True
            )
        )
    )
    draws = (
        (
            epoch,
            [
                ordering.draw_epoch_samples(size, quota, seed, epoch, dataset, subset)
                for dataset, (size, quota, subset) in datasets
            ],
        )
        for epoch in count()
    )
    return build_plan_from_draws(draws, corpus, batch_spec, seed, epochs, max_steps)


def build_plan_from_draws(
    draws: EpochDraws,
    corpus: CorpusIndex,
    batch_spec: GlobalBatchSpec,
    seed: int,
    epochs: int | None,
    max_steps: int | None,
    num_empty_steps: int = 0,
    earlier_epoch_ends: Sequence[int] = (),
) -> Plan:
    block_bounds, block_lanes = ordering.assign_blocks_to_lanes(corpus.chunk_sizes, batch_spec.lanes, seed)
    lane_of = np.repeat(block_lanes.astype(np.int32), np.diff(block_bounds))
    orders = [np.empty(0, dtype=np.uint32 if len(corpus.lengths) < 2**32 else np.int64)]
    sizes, ends, steps = [np.zeros(num_empty_steps, dtype=np.int64)], list(earlier_epoch_ends), num_empty_steps
    for epoch, drawn in draws:
        if (epoch >= (epochs or 0)) if max_steps is None else (steps >= max_steps):
            break
        order, step_sizes = _order_epoch(drawn, corpus, batch_spec, lane_of, seed, epoch)
        if not len(order) and sum(map(len, drawn)) >= sum(corpus.samples_per_epoch):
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
        targets=corpus.target_counts,
        block_bounds=block_bounds,
        block_lanes=block_lanes,
        earlier_visits=np.zeros(1, dtype=np.int64),
    )


def _order_epoch(
    draws: list[Array], corpus: CorpusIndex, rule: GlobalBatchSpec, lane_of: Array, seed: int, epoch: int
) -> tuple[Array, Array]:
    """An epoch's order, and the sizes of its steps."""
    firsts = accumulate(corpus.dataset_sizes, initial=0)
    order = ordering.interleave([first + draw for first, draw in zip(firsts, draws, strict=False)])
    if rule.lanes > 1:
        order = ordering.interleave_lanes(order, lane_of[order], rule.lanes)
    if rule.drop_last and len(order):  # before bucketing, or it would always be the longest that are dropped
        order = ordering.drop_last_partial_step(order, corpus.lengths, rule)
    if rule.bucketed and len(order):
        return ordering.bucket_by_length(order, lane_of[order], corpus.lengths, rule, seed, epoch)
    return order, ordering.compute_step_sizes(corpus.lengths[order], rule)
