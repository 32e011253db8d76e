"""Computes the order of an epoch's samples, with pure functions of sizes, quotas and the seed.

A quota is how many samples a dataset gives to an epoch. A chunk is the tokenized samples of one shard. A block is a run
of consecutive samples that is copied to a node as a unit. A lane is a fixed set of blocks, which one node holds under
`partition_by: local`.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from workflow_lib.batching.settings import GlobalBatchSpec
from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import derive_seed

BLOCKS_PER_LANE = 16
"""With several lanes, each lane gets at least about this many blocks of every dataset, so that lanes are even."""
STEPS_PER_BUCKET_WINDOW = 50
"""How many consecutive steps have their samples sorted by length together."""


def seeded_permutation(size: int, *key: int | str) -> Array:
    """Returns a permutation of `range(size)` that depends only on `size` and `key`."""
    # NumPy promises to keep RandomState's stream, unlike Generator's. A plan must outlive upgrades.
    return np.random.RandomState(np.random.PCG64(derive_seed(*key))).permutation(size)


def sample_subset(size: int, count: int, seed: int, dataset: int) -> Array:
    """Returns the indices of `count` of a dataset's samples. With one seed, a smaller subset is inside a larger one.

    `size` is the dataset's number of samples. `dataset` is its position in the mixture, and only varies the seed.
    """
    return seeded_permutation(size, seed, "turns", dataset)[:count]


def draw_epoch_samples(
    size: int, quota: int, seed: int, epoch: int, dataset: int, subset_size: int | None = None
) -> Array:
    """Returns the indices of the `quota` samples that a dataset, or its fixed subset, gives to an epoch.

    They are shuffled whole passes, then a remainder that starts where the last epoch's ended, so every sample is seen.
    The indices are within the dataset, which has `size` samples. `epoch` and `dataset` are positions, counted from 0.
    """
    count = subset_size or size
    passes, extra = (0, quota) if quota <= count < size else divmod(quota, count)
    parts = [seeded_permutation(count, seed, "pass", epoch, dataset, index) for index in range(passes)]
    if extra or count < size:
        subset = sample_subset(size, count, seed, dataset)
        parts = [subset[part] for part in parts] if count < size else parts
        rotation = subset[(epoch * extra + np.arange(extra)) % count]
        parts.append(rotation[seeded_permutation(extra, seed, "extra", epoch, dataset)])
    return np.concatenate(parts) if parts else np.empty(0, dtype=np.int64)


def interleave(streams: Sequence[Array]) -> Array:
    """Merges arrays into one, keeping the order within each array and spreading each evenly over the result."""
    if len(streams) == 1:
        return streams[0]
    positions = np.concatenate([(np.arange(len(stream)) + 0.5) / max(len(stream), 1) for stream in streams])
    return np.concatenate(streams)[np.argsort(positions, kind="stable")]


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
    """Reorders an epoch so that any span of it draws from the lanes in proportion to their size.

    `order` has the epoch's sample indices, and `sample_lanes` has the lane at each position of `order`.
    """
    bounds = np.cumsum(np.bincount(sample_lanes, minlength=num_lanes))[:-1]
    return interleave(np.split(order[np.argsort(sample_lanes, kind="stable")], bounds))


def compute_step_sizes(lengths: Array, batch_spec: GlobalBatchSpec) -> Array:
    """Returns the number of samples in each step, at least 1, for samples of these lengths in this order."""
    if not batch_spec.tokens:
        return np.diff(np.append(np.arange(0, len(lengths), batch_spec.size), len(lengths)))
    totals, bounds = np.append(0, np.cumsum(lengths, dtype=np.int64)), [0]
    while (start := bounds[-1]) < len(lengths):
        bounds.append(max(start + 1, int(np.searchsorted(totals, totals[start] + batch_spec.tokens, side="right")) - 1))
    return np.diff(bounds)


def drop_last_partial_step(order: Array, lengths: Array, batch_spec: GlobalBatchSpec) -> Array:
    """Returns an epoch's order without the samples of its last step, unless that step is full.

    `lengths` has every sample's number of tokens, by the sample's index and not by its position in `order`.
    """
    last = order[len(order) - compute_step_sizes(lengths[order], batch_spec)[-1] :]
    is_full = lengths[last].sum() >= batch_spec.tokens if batch_spec.tokens else len(last) == batch_spec.size
    return order if is_full else order[: -len(last)]


def bucket_by_length(
    order: Array, sample_lanes: Array, lengths: Array, batch_spec: GlobalBatchSpec, seed: int, epoch: int
) -> tuple[Array, Array]:
    """Returns an epoch's order with samples of similar length in each step, and the size of each step.

    Samples are sorted within windows of steps, each lane keeping its positions. The full steps are then shuffled.
    `sample_lanes` has the lane at each position of `order`, whereas `lengths` is by the sample's index.
    """
    sizes = compute_step_sizes(lengths[order], batch_spec)
    window = np.repeat(np.arange(len(sizes)) // STEPS_PER_BUCKET_WINDOW, sizes)
    bucketed = np.empty_like(order)
    bucketed[np.lexsort((sample_lanes, window))] = order[np.lexsort((lengths[order], sample_lanes, window))]
    sizes = compute_step_sizes(lengths[bucketed], batch_spec)
    num_full = len(sizes) - bool(batch_spec.tokens or sizes[-1] < batch_spec.size)
    shuffled = np.append(seeded_permutation(num_full, seed, "steps", epoch), np.arange(num_full, len(sizes)))
    return bucketed[np.argsort(np.repeat(np.argsort(shuffled), sizes), kind="stable")], sizes[shuffled]
