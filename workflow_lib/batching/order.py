"""The order of an epoch: pure functions of sizes, weights and the seed."""

import heapq
from collections.abc import Sequence

import numpy as np

from workflow_lib.batching.settings import GlobalBatchSpec
from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import derive_seed

BLOCKS_PER_LANE = 16
STEPS_PER_BUCKET_WINDOW = 50


def seeded_permutation(size: int, *key: int | str) -> Array:
    # NumPy promises to keep RandomState's stream, unlike Generator's. A plan must outlive upgrades.
    return np.random.RandomState(np.random.PCG64(derive_seed(*key))).permutation(size)


def sample_subset(size: int, count: int, seed: int, dataset: int) -> Array:
    """Picks `count` of a dataset's samples. With one seed, a smaller subset lies inside a larger one."""
    return seeded_permutation(size, seed, "turns", dataset)[:count]


def draw_epoch_samples(
    size: int, quota: int, seed: int, epoch: int, dataset: int, subset_size: int | None = None
) -> Array:
    """Returns an epoch's samples from a dataset, or from its fixed subset.

    Those are whole passes, and then a draw that goes on where the last epoch's ended, so all samples get their turn.
    """
    count = subset_size or size
    passes, extra = (0, quota) if quota <= count < size else divmod(quota, count)
    parts = [seeded_permutation(count, seed, "pass", epoch, dataset, number) for number in range(passes)]
    if extra or count < size:
        chosen = sample_subset(size, count, seed, dataset)
        parts = [chosen[part] for part in parts] if count < size else parts
        turns = chosen[(epoch * extra + np.arange(extra)) % count]
        parts.append(turns[seeded_permutation(extra, seed, "extra", epoch, dataset)])
    return np.concatenate(parts) if parts else np.empty(0, dtype=np.int64)


def interleave(streams: Sequence[Array]) -> Array:
    """Keeps each stream's order, and spreads each one evenly over the result."""
    if len(streams) == 1:
        return streams[0]
    positions = np.concatenate([(np.arange(len(stream)) + 0.5) / max(len(stream), 1) for stream in streams])
    return np.concatenate(streams)[np.argsort(positions, kind="stable")]


def assign_blocks_to_lanes(chunks: Sequence[Sequence[int]], num_lanes: int, seed: int) -> tuple[Array, Array]:
    """Cuts each dataset's chunks into blocks. Returns the blocks' bounds, and each one's lane."""
    sizes, dealt, totals = list[int](), list[int](), [0] * num_lanes
    for dataset, chunk_sizes in enumerate(chunks):
        most = max(chunk_sizes) if num_lanes == 1 else max(1, sum(chunk_sizes) // (num_lanes * BLOCKS_PER_LANE))
        blocks = [min(most, chunk - start) for chunk in chunk_sizes for start in range(0, chunk, most)]
        block_lanes = [0] * len(blocks)
        # Each lane gets its share of every dataset; ties go to the lane with least of the earlier ones.
        emptiest = sorted((0, total, lane) for lane, total in enumerate(totals))
        for block in seeded_permutation(len(blocks), seed, "blocks", dataset).tolist():
            held, earlier, lane = emptiest[0]
            heapq.heapreplace(emptiest, (held + blocks[block], earlier, lane))
            block_lanes[block] = lane
            totals[lane] += blocks[block]
        sizes += blocks
        dealt += block_lanes
    return np.cumsum([0, *sizes]), np.array(dealt, dtype=np.int64)


def interleave_lanes(order: Array, sample_lanes: Array, num_lanes: int) -> Array:
    """Reorders an epoch so that any stretch of it draws from the lanes in proportion to their size."""
    bounds = np.cumsum(np.bincount(sample_lanes, minlength=num_lanes))[:-1]
    return interleave(np.split(order[np.argsort(sample_lanes, kind="stable")], bounds))


def compute_step_sizes(lengths: Array, batch_spec: GlobalBatchSpec) -> Array:
    """The size of each step, for samples of these lengths in this order. A step has at least one."""
    if not batch_spec.tokens:
        return np.diff(np.append(np.arange(0, len(lengths), batch_spec.size), len(lengths)))
    totals, bounds = np.append(0, np.cumsum(lengths, dtype=np.int64)), [0]
    while (start := bounds[-1]) < len(lengths):
        bounds.append(max(start + 1, int(np.searchsorted(totals, totals[start] + batch_spec.tokens, side="right")) - 1))
    return np.diff(bounds)


def drop_last_partial_step(order: Array, lengths: Array, batch_spec: GlobalBatchSpec) -> Array:
    last = order[len(order) - compute_step_sizes(lengths[order], batch_spec)[-1] :]
    is_full = lengths[last].sum() >= batch_spec.tokens if batch_spec.tokens else len(last) == batch_spec.size
    return order if is_full else order[: -len(last)]


def bucket_by_length(
    order: Array, sample_lanes: Array, lengths: Array, batch_spec: GlobalBatchSpec, seed: int, epoch: int
) -> tuple[Array, Array]:
    """Sorts by length within windows of steps, each lane keeping its places, then shuffles the full steps."""
    sizes = compute_step_sizes(lengths[order], batch_spec)
    window = np.repeat(np.arange(len(sizes)) // STEPS_PER_BUCKET_WINDOW, sizes)
    bucketed = np.empty_like(order)
    bucketed[np.lexsort((sample_lanes, window))] = order[np.lexsort((lengths[order], sample_lanes, window))]
    sizes = compute_step_sizes(lengths[bucketed], batch_spec)
    full = len(sizes) - bool(batch_spec.tokens or sizes[-1] < batch_spec.size)
    turns = np.append(seeded_permutation(full, seed, "steps", epoch), np.arange(full, len(sizes)))
    return bucketed[np.argsort(np.repeat(np.argsort(turns), sizes), kind="stable")], sizes[turns]
