"""Computes the order of an epoch's samples, with pure functions of sizes, quotas and the seed.

A quota is how many samples a dataset gives to an epoch. A chunk is the tokenized samples of one shard. A block is a run
of consecutive samples that is copied to a node as a unit. A lane is a fixed set of blocks, which one node holds under
`partition_by: local`.

An epoch may have a billion samples, so the functions work a slice at a time, on 32-bit indices that are kept on disk.
Only a shuffle has a whole array in memory.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from workflow_lib.batching.settings import GlobalBatchSpec
from workflow_lib.core import arrays
from workflow_lib.core.arrays import Array, concat_lazily, iter_slices
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.mapped_arrays import concat_to_disk, iter_parts, iter_spans, release

BLOCKS_PER_LANE = 16
"""With several lanes, each lane gets at least about this many blocks of every dataset, so that lanes are even."""
STEPS_PER_BUCKET_WINDOW = 50
"""How many consecutive steps have their samples sorted by length together."""


def get_index_dtype(size: int) -> type[np.integer]:
    """Returns the dtype for the indices of `size` samples."""
    return np.uint32 if size < 2**32 else np.int64


def seeded_permutation(size: int, *key: int | str) -> Array:
    """Returns a permutation of `range(size)` that depends only on `size` and `key`."""
    return _shuffle(np.arange(size, dtype=get_index_dtype(size)), *key)


def _shuffle(values: Array, *key: int | str) -> Array:
    # NumPy promises to keep RandomState's stream, unlike Generator's. A plan must outlive upgrades.
    np.random.RandomState(np.random.PCG64(derive_seed(*key))).shuffle(values)
    return values


def sample_subset(size: int, count: int, seed: int, dataset: int) -> Array:
    """Returns the indices of `count` of a dataset's samples. With one seed, a smaller subset is inside a larger one.

    `size` is the dataset's number of samples. `dataset` is its position in the mixture, and only varies the seed.
    """
    return concat_to_disk([seeded_permutation(size, seed, "turns", dataset)[:count]], get_index_dtype(size))


def draw_epoch_samples(
    size: int, quota: int, seed: int, epoch: int, dataset: int, subset_size: int | None = None
) -> Array:
    """Returns the indices of the `quota` samples that a dataset, or its fixed subset, gives to an epoch.

    They are shuffled whole passes, then a remainder that starts where the last epoch's ended, so every sample is seen.
    The indices are within the dataset, which has `size` samples. `epoch` and `dataset` are positions, counted from 0.
    """
    count, dtype = subset_size or size, get_index_dtype(size)
    passes, extra = (0, quota) if quota <= count < size else divmod(quota, count)
    subset = sample_subset(size, count, seed, dataset) if extra or count < size else np.empty(0, dtype)

    def read_subset(start: int, length: int) -> Array:
        pieces = subset[start : start + length], subset[: max(start + length - count, 0)]
        return concat_lazily((part for piece in pieces for part in iter_parts(piece)), dtype)

    def iter_draws() -> Iterator[Array]:
        for index in range(passes):
            key = (seed, "pass", epoch, dataset, index)
            yield _shuffle(read_subset(0, count), *key) if count < size else seeded_permutation(size, *key)
        yield _shuffle(read_subset(epoch * extra % count, extra), seed, "extra", epoch, dataset)

    return concat_to_disk(iter_draws(), dtype)


def interleave(streams: Sequence[Array]) -> Iterator[Array]:
    """Yields, in parts, a merger of arrays that keeps the order within each array and spreads each evenly.

    Element i of a stream of n has the position (i + 0.5) / n. The positions from 0 to 1 are sorted a range at a time.
    """
    num_ranges = math.ceil(sum(map(len, streams)) / arrays.SLICE_SIZE)
    cuts = [
        [_count_positions_below(end / num_ranges, len(stream)) for stream in streams] for end in range(1, num_ranges)
    ]
    for starts, stops in pairwise([[0] * len(streams), *cuts, list(map(len, streams))]):
        spans = list(zip(streams, starts, stops, strict=True))
        positions = np.concatenate([(np.arange(start, stop) + 0.5) / max(len(s), 1) for s, start, stop in spans])
        values = np.concatenate([stream[start:stop] for stream, start, stop in spans])
        release(*streams)
        yield values[np.argsort(positions, kind="stable")]


def _count_positions_below(limit: float, length: int) -> int:
    # A search, since a formula could round otherwise than the positions themselves do.
    return bisect_left(range(length), limit, key=lambda index: (index + 0.5) / length)


def assign_blocks_to_lanes(chunks: Sequence[Sequence[int]], num_lanes: int, seed: int) -> tuple[Array, Array]:
    """Cuts the chunks into blocks, and returns the blocks' bounds in samples and the lane of each block.

    `chunks` has, for each dataset, the number of samples in each of its chunks.
    """
    sizes, all_lanes, totals = list[int](), list[int](), [0] * num_lanes
    for dataset, chunk_sizes in enumerate(chunks):
        limit = max(chunk_sizes) if num_lanes == 1 else max(1, sum(chunk_sizes) // (num_lanes * BLOCKS_PER_LANE))
        blocks = [min(limit, chunk - start) for chunk in chunk_sizes for start in range(0, chunk, limit)]
        block_lanes = [0] * len(blocks)
        # Each lane gets its share of every dataset; ties go to the lane with the least of earlier datasets.
        emptiest = sorted((0, total, lane) for lane, total in enumerate(totals))
        for block in seeded_permutation(len(blocks), seed, "blocks", dataset).tolist():
            count, earlier, lane = emptiest[0]
            heapq.heapreplace(emptiest, (count + blocks[block], earlier, lane))
            block_lanes[block] = lane
            totals[lane] += blocks[block]
        sizes += blocks
        all_lanes += block_lanes
    return np.cumsum([0, *sizes]), np.array(all_lanes, dtype=np.int64)


def interleave_lanes(order: Array, sample_lanes: Array, num_lanes: int) -> Array:
    """Returns an epoch reordered, so that any span of it draws from the lanes in proportion to their size.

    `order` has the epoch's sample indices, and `sample_lanes` has each sample's lane, by the sample's index.
    """
    counts = [np.bincount(sample_lanes[part], minlength=num_lanes) for part in iter_parts(order)]
    bounds = np.append(0, np.cumsum(sum(counts, np.zeros(num_lanes, dtype=np.int64))))
    by_lane, starts = concat_to_disk([order], order.dtype), bounds[:-1].copy()
    for span, sizes in zip(iter_spans(order, by_lane), counts, strict=True):
        by_lane[_expand_ranges(starts, sizes)] = order[span][np.argsort(sample_lanes[order[span]], kind="stable")]
        starts += sizes
    return concat_to_disk(interleave(np.split(by_lane, bounds[1:-1])), order.dtype)


def _expand_ranges(starts: Array, sizes: Array) -> Array:
    """Returns the ranges that have these starts and sizes, concatenated."""
    return np.asarray(np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))


def compute_step_sizes(order: Array, lengths: Array, batch_spec: GlobalBatchSpec) -> Array:
    """Returns the number of samples in each step, at least 1. `lengths` has each sample's tokens, by its index."""
    if not batch_spec.tokens:
        return np.diff(np.append(np.arange(0, len(order), batch_spec.size), len(order)))
    bounds, window = [0], arrays.SLICE_SIZE
    while (first := bounds[-1]) < len(order):
        totals = np.append(0, np.cumsum(lengths[order[first : first + window]], dtype=np.int64))
        release(order)
        while (start := bounds[-1] - first) < len(totals) - 1:
            end = max(start + 1, int(np.searchsorted(totals, totals[start] + batch_spec.tokens, side="right")) - 1)
            if end == window and first + end < len(order):  # samples beyond the window may fit in this step
                break
            bounds.append(first + end)
        window *= 2 if bounds[-1] == first else 1
    return np.diff(bounds)


def sum_per_step(
    order: Array, step_bounds: Array, per_sample: Array, transform: Callable[[Array], Array] = np.asarray
) -> Array:
    """Returns, for each step, the sum of its samples' values in `per_sample`, each after `transform`."""
    at_bounds, before = np.zeros(len(step_bounds), dtype=np.int64), 0
    for span in iter_spans(order):
        totals = before + np.cumsum(transform(per_sample[order[span]]), dtype=np.int64)
        inside = slice(*np.searchsorted(step_bounds, [span.start, span.stop], side="right"))
        at_bounds[inside], before = totals[step_bounds[inside] - span.start - 1], totals[-1]
    return np.diff(at_bounds)


def drop_last_partial_step(order: Array, lengths: Array, batch_spec: GlobalBatchSpec) -> Array:
    """Returns an epoch's order without the samples of its last step, unless that step is full.

    `lengths` has every sample's number of tokens, by the sample's index and not by its position in `order`.
    """
    last = order[len(order) - compute_step_sizes(order, lengths, batch_spec)[-1] :]
    is_full = lengths[last].sum() >= batch_spec.tokens if batch_spec.tokens else len(last) == batch_spec.size
    return order if is_full else order[: -len(last)]


def bucket_by_length(
    order: Array, sample_lanes: Array, lengths: Array, batch_spec: GlobalBatchSpec, seed: int, epoch: int
) -> tuple[Array, Array]:
    """Returns an epoch's order with samples of similar length in each step, and the size of each step.

    Samples are sorted within windows of steps, each lane keeping its positions. The full steps are then shuffled.
    `order` is overwritten. `sample_lanes` and `lengths` are by the sample's index.
    """
    sizes = compute_step_sizes(order, lengths, batch_spec)
    for window in np.split(order, np.cumsum(sizes)[STEPS_PER_BUCKET_WINDOW - 1 :: STEPS_PER_BUCKET_WINDOW]):
        lanes = sample_lanes[window]
        window[np.argsort(lanes, kind="stable")] = window[np.lexsort((lengths[window], lanes))]
        release(order)
    sizes = compute_step_sizes(order, lengths, batch_spec)
    num_full = len(sizes) - bool(batch_spec.tokens or sizes[-1] < batch_spec.size)
    shuffled = np.append(seeded_permutation(num_full, seed, "steps", epoch), np.arange(num_full, len(sizes)))
    starts, spans = np.cumsum(sizes) - sizes, iter_slices(len(sizes), 1 + arrays.SLICE_SIZE // int(sizes.max()))

    def iter_steps() -> Iterator[Array]:
        for span in spans:
            yield order[_expand_ranges(starts[shuffled[span]], sizes[shuffled[span]])]
            release(order)

    release(lengths)
    return concat_to_disk(iter_steps(), order.dtype), sizes[shuffled]
