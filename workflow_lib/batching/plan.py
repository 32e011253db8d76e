"""Builds a run's plan: which samples make up every optimizer step, whatever the number of ranks.

Staging copies the training data to a node's own disk. It copies blocks: runs of consecutive samples within a chunk,
which is the tokenized form of one shard. A lane is a fixed set of blocks. Every step draws evenly from all lanes, so
that under `partition_by: local` a node needs to stage only its own.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, count
from pathlib import Path
from typing import Self

import numpy as np

from workflow_lib.batching import order as ordering
from workflow_lib.batching.settings import GlobalBatchSpec, PlanLength
from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.mapped_arrays import concat_to_disk, iter_parts, iter_spans, move_to_disk, release
from workflow_lib.shards.cache import NUM_TARGETS_FIELD
from workflow_lib.shards.cache_reader import CacheReader


@dataclass(frozen=True)
class CorpusIndex:
    """Holds all that planning needs to know of the training data. Samples are numbered through the datasets in turn."""

    chunk_sizes: Sequence[Sequence[int]]
    """For each dataset, the number of samples in each of its chunks."""
    lengths: Array
    """The number of tokens in each sample."""
    target_counts: Array
    """The number of loss terms in each sample."""
    quotas: Sequence[int] | None = None
    """The number of samples that each dataset gives to an epoch. By default, its size."""
    subset_sizes: Sequence[int] | None = None
    """The size of each dataset's fixed subset, from which all epochs draw. By default, the whole dataset."""
    usable: Sequence[Array] | None = None
    """The indices of each dataset's samples outside a held-out fold. Quotas and subsets are drawn from these."""

    @classmethod
    def from_readers(
        cls, readers: Sequence[CacheReader], quotas: Sequence[int] | None, subsets: Sequence[int] | None = None
    ) -> Self:
        """Builds the index from each dataset's token cache. `subsets` become the `subset_sizes`."""
        targets = (values for reader in readers for values in reader.iter_values(NUM_TARGETS_FIELD))
        return cls(
            chunk_sizes=[[chunk.samples for chunk in reader.cache.chunks] for reader in readers],
            lengths=concat_to_disk((lengths for reader in readers for lengths in reader.iter_lengths()), np.int32),
            target_counts=concat_to_disk(targets, np.int32),
            quotas=quotas,
            subset_sizes=subsets,
        )

    @property
    def dataset_sizes(self) -> list[int]:
        """The number of samples in each dataset."""
        return [sum(chunks) for chunks in self.chunk_sizes]

    @property
    def samples_per_epoch(self) -> list[int]:
        """The number of samples that each dataset gives to an epoch."""
        return list(self.quotas or self.dataset_sizes)


@dataclass(frozen=True)
class Plan:
    """Holds the samples of every step of a run. Each field is stored as a `.npy` file of the same name."""

    order: Array
    """The indices of the samples in the order of training, through all epochs."""
    step_bounds: Array
    """Step n, counted from 1, is `order[step_bounds[n - 1]:step_bounds[n]]`."""
    epoch_ends: Array
    """The last step of each whole epoch."""
    lengths: Array
    """The number of tokens in each sample, by the sample's index and not by its position in `order`."""
    targets: Array
    """How many terms each sample adds to the loss, such as its trained tokens, by the sample's index.

    A step's summed loss is divided by the sum of these over the step's samples.
    """
    block_bounds: Array
    """Block b, counted from 0, holds the samples whose indices are in `range(block_bounds[b], block_bounds[b + 1])`."""
    block_lanes: Array
    """The lane of each block, counted from 0."""
    earlier_visits: Array
    """How many times each sample, by its index, was seen or skipped in the earlier plans that this one continues.

    A further continuation adds these to its own counts, to put the least seen samples first. A plan that continues none
    has `[0]`, which broadcasts.
    """

    @property
    def num_steps(self) -> int:
        """The number of steps, including the empty ones with which a continued plan starts."""
        return len(self.step_bounds) - 1

    def step_samples(self, step: int) -> Array:
        """Returns the indices of the samples in a step, which is counted from 1."""
        return self.order[self.step_bounds[step - 1] : self.step_bounds[step]]

    def sample_lanes(self, samples: Array) -> Array:
        """Returns the lane of each of these samples."""
        return np.asarray(self.block_lanes[np.searchsorted(self.block_bounds, samples, side="right") - 1])

    def sum_per_step(self, per_sample: Array, transform: Callable[[Array], Array] = np.asarray) -> Array:
        """Returns, for each step, the sum of its samples' values in `per_sample`, each after `transform`."""
        return ordering.sum_per_step(self.order, self.step_bounds, per_sample, transform)

    def count_consumed(self, step: int, dataset_sizes: Sequence[int]) -> list[tuple[int, int]]:
        """Returns `(samples, tokens)` for each dataset: how much of it this plan has used by the end of `step`."""
        totals, ends = np.zeros((2, len(dataset_sizes)), dtype=np.int64), np.cumsum(dataset_sizes)
        for samples in iter_parts(self.order[: self.step_bounds[step]]):
            datasets = np.searchsorted(ends, samples, side="right")
            totals[0] += np.bincount(datasets, minlength=len(dataset_sizes))
            totals[1] += np.bincount(datasets, self.lengths[samples], len(dataset_sizes)).astype(np.int64)
        release(self.lengths)
        return [(samples, tokens) for samples, tokens in totals.T.tolist()]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `order` and `step_bounds`, in hex. It identifies which samples are in each step.

        A training records it, so that a changed plan is noticed. Computing it reads the whole order, so ranks use the
        recorded value.
        """
        digest = hashlib.sha256()
        for array in (self.order, self.step_bounds):
            for part in iter_parts(array):
                digest.update(np.ascontiguousarray(part, dtype="<i8").data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        """Writes the plan into a new folder."""
        folder.mkdir(parents=True)
        for field in fields(self):
            with (folder / f"{field.name}.npy").open("wb") as file:
                array = getattr(self, field.name)
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                file.writelines(part.tobytes() for part in iter_parts(array))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Opens a saved plan with memory maps, so that a rank reads only the steps that it reaches."""
        return cls(*(np.asarray(np.load(folder / f"{field.name}.npy", mmap_mode="r")) for field in fields(cls)))


EpochDraws = Iterator[list[Array]]
"""For each epoch without end, the indices of its samples within each dataset."""


def make_plan(corpus: CorpusIndex, batch_spec: GlobalBatchSpec, seed: int, length: PlanLength | None = None) -> Plan:
    """Returns the plan of that length, by default one epoch. No step spans two epochs."""
    return build_plan_from_draws(_draw_epochs(corpus, seed), corpus, batch_spec, seed, length or PlanLength())


def _draw_epochs(corpus: CorpusIndex, seed: int) -> EpochDraws:
    sizes, quotas = list(map(len, corpus.usable)) if corpus.usable else corpus.dataset_sizes, corpus.samples_per_epoch
    limits = list(enumerate(corpus.subset_sizes or sizes))

    def draw(epoch: int, dataset: int, limit: int) -> Array:
        drawn = ordering.draw_epoch_samples(sizes[dataset], quotas[dataset], seed, epoch, dataset, limit)
        return corpus.usable[dataset][drawn] if corpus.usable else drawn

    for epoch in count():
        yield move_to_disk((draw(epoch, *limit) for limit in limits), ordering.get_index_dtype(len(corpus.lengths)))


def build_plan_from_draws(
    draws: EpochDraws,
    corpus: CorpusIndex,
    batch_spec: GlobalBatchSpec,
    seed: int,
    length: PlanLength,
    num_empty_steps: int = 0,
    earlier_tokens: int = 0,
    earlier_epoch_ends: Sequence[int] = (),
) -> Plan:
    """Orders each epoch's samples and cuts them into steps, until `length` is reached.

    A plan that continues another starts with `num_empty_steps` empty steps, which stand for `earlier_tokens`, and with
    that plan's `earlier_epoch_ends`.
    """
    block_bounds, block_lanes = ordering.assign_blocks_to_lanes(corpus.chunk_sizes, batch_spec.lanes, seed)
    sample_lanes = np.repeat(block_lanes.astype(np.min_scalar_type(batch_spec.lanes - 1)), np.diff(block_bounds))
    sizes, ends = [np.zeros(num_empty_steps, dtype=np.int64)], list(earlier_epoch_ends)

    def iter_orders() -> Iterator[Array]:
        steps, tokens = num_empty_steps, earlier_tokens
        while not length.is_reached(len(ends), steps, tokens):
            release(corpus.lengths)  # to make room for the shuffle
            order, step_sizes = _order_epoch(next(draws), corpus, batch_spec, sample_lanes, seed, len(ends))
            ends.append(steps + len(step_sizes))
            if length.max_tokens is not None:
                step_tokens = ordering.sum_per_step(order, np.append(0, np.cumsum(step_sizes)), corpus.lengths)
                step_sizes = step_sizes[: np.searchsorted(np.cumsum(step_tokens), length.max_tokens - tokens) + 1]
                tokens += int(step_tokens.sum())
            elif length.max_steps is not None:
                step_sizes = step_sizes[: length.max_steps - steps]
            sizes.append(step_sizes)
            steps += len(step_sizes)
            yield order[: step_sizes.sum()]
            del order  # before the next epoch's is made

    order = concat_to_disk(iter_orders(), ordering.get_index_dtype(len(corpus.lengths)))
    step_bounds = np.append(0, np.cumsum(np.concatenate(sizes)))
    return Plan(
        order=order,
        step_bounds=step_bounds,
        epoch_ends=np.array([end for end in ends if end < len(step_bounds)], dtype=np.int64),
        lengths=corpus.lengths,
        targets=corpus.target_counts,
        block_bounds=block_bounds,
        block_lanes=block_lanes,
        earlier_visits=np.zeros(1, dtype=np.int64),
    )


def _order_epoch(
    draws: list[Array], corpus: CorpusIndex, spec: GlobalBatchSpec, sample_lanes: Array, seed: int, epoch: int
) -> tuple[Array, Array]:
    """Returns an epoch's samples in order, and the size of each of its steps."""
    num_drawn = len(order := _merge_draws(draws, corpus))
    if spec.lanes > 1:
        order = ordering.interleave_lanes(order, sample_lanes, spec.lanes)
    if spec.drop_last and len(order):  # before bucketing, or it would always be the longest that are dropped
        order = ordering.drop_last_partial_step(order, corpus.lengths, spec)
    if not len(order) and num_drawn >= sum(corpus.samples_per_epoch):
        raise ShardlineError("batching.drop_last leaves nothing: an epoch is less than one step. Lower the batch.")
    if spec.bucketed and len(order):
        return ordering.bucket_by_length(order, sample_lanes, corpus.lengths, spec, seed, epoch)
    return order, ordering.compute_step_sizes(order, corpus.lengths, spec)


def _merge_draws(draws: list[Array], corpus: CorpusIndex) -> Array:
    """Numbers the datasets' samples through the corpus, and interleaves them. It empties `draws`, to free them."""
    dtype, streams = ordering.get_index_dtype(len(corpus.lengths)), []
    for offset in accumulate(corpus.dataset_sizes[:-1], initial=0):
        streams.append(draws.pop(0).astype(dtype, copy=False))
        for span in iter_spans(streams[-1]) if offset else ():
            streams[-1][span] += offset
    return streams[0] if len(streams) == 1 else concat_to_disk(ordering.interleave(streams), dtype)
