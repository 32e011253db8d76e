"""Divides a step's samples among the ranks and into micro-batches, without changing which samples are in the step.

The plan lists each step's samples. It also puts every sample in a lane, a fixed partition of the data. Under
`partition_by: local` a node has only some lanes on its disk, so a sample must go to one of that node's ranks.
"""

import heapq
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from workflow_lib.batching.plan import Plan
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.arrays import Array

ATTENTION_BREAK_EVEN_LENGTH = 4096
"""The approximate sample length at which attention costs as much as the rest of a layer."""

MicroBatches = list[list[int]]
"""One rank's micro-batches, each a list of sample indices."""


@dataclass(frozen=True)
class Topology:
    """Holds the number of data-parallel ranks, and of the groups of ranks that have the same lanes on their disk."""

    num_ranks: int
    num_groups: int = 1
    """The number of equal groups of consecutive ranks, such as nodes. With 1, any rank can load any sample."""


def lanes_to_groups(lanes: Array, num_groups: int) -> Array:
    """Returns the group of ranks that holds each of these lanes."""
    return lanes % num_groups


def estimate_cost(lengths: Array) -> Array:
    """Returns the relative compute cost of samples of these lengths: linear, plus a quadratic term for attention."""
    return np.asarray(lengths * (1 + lengths / ATTENTION_BREAK_EVEN_LENGTH))


def estimate_step_costs(plan: Plan) -> Array:
    """Returns the sum of `estimate_cost` over each step's samples, as whole numbers."""
    return plan.sum_per_step(plan.lengths, lambda lengths: np.ceil(estimate_cost(lengths)))


def assign_microbatches(plan: Plan, step: int, topology: Topology, settings: BatchingSettings) -> list[MicroBatches]:
    """Splits the samples of one step, counted from 1, into micro-batches for each data-parallel rank.

    Ranks are padded with empty micro-batches to the same count, so that they all make the same collective calls.
    """
    samples, ranks_per_group = plan.step_samples(step), topology.num_ranks // topology.num_groups
    by_group = [samples]
    if topology.num_groups > 1:
        groups = lanes_to_groups(plan.sample_lanes(samples), topology.num_groups)
        by_group = [samples[groups == group] for group in range(topology.num_groups)]
    by_rank = (share for group in by_group for share in partition_by_cost(group, plan.lengths, ranks_per_group))
    return pad_microbatches([split_microbatches(rank_samples, plan.lengths, settings) for rank_samples in by_rank])


def partition_by_cost(samples: Array, lengths: Array, num_ranks: int) -> list[list[int]]:
    """Returns each rank's samples, longest first. Each sample goes to the rank with the least work so far.

    `samples` are sample indices, and `lengths` has the number of tokens of every sample in the plan, by its index.
    """
    samples = samples.take((-lengths.take(samples)).argsort(kind="stable"))
    if num_ranks == 1:
        return [samples.tolist()]
    rank_samples: list[list[int]] = [[] for _ in range(num_ranks)]
    loads = [(0.0, rank) for rank in range(num_ranks)]
    for sample, cost in zip(samples.tolist(), estimate_cost(lengths[samples]).tolist(), strict=True):
        load, rank = loads[0]
        rank_samples[rank].append(sample)
        heapq.heapreplace(loads, (load + cost, rank))
    return rank_samples


def split_microbatches(longest_first: list[int], lengths: Array, settings: BatchingSettings) -> MicroBatches:
    """Splits one rank's samples into micro-batches, each as full as the settings allow and never empty.

    `lengths` is by the sample's index. A sample with more than `micro_batch_tokens` gets a micro-batch of its own.
    """
    sizes, budget = lengths[longest_first].tolist(), settings.micro_batch_tokens
    batches, totals, start = MicroBatches(), [0, *accumulate(sizes)], 0
    while start < len(sizes):
        fits = bisect_right(totals, totals[start] + budget) - 1 - start if settings.packed else budget // sizes[start]
        count = max(1, min(fits, settings.micro_batch_size or fits))
        if not settings.packed and settings.micro_batch_padding is not None:
            count = _count_within_padding(sizes[start : start + count], settings.micro_batch_padding)
        batches.append(longest_first[start : start + count])
        start += count
    return batches


def _count_within_padding(longest_first: list[int], max_share: float) -> int:
    """Returns how many of the first lengths can be padded to the longest, with at most this share of padding."""
    padding = accumulate(longest_first[0] - size for size in longest_first)
    return sum(total <= max_share * count * longest_first[0] for count, total in enumerate(padding, start=1))


def pad_microbatches(batches_by_rank: list[MicroBatches]) -> list[MicroBatches]:
    """Appends empty micro-batches until every rank has the same number."""
    count = max(map(len, batches_by_rank))
    return [batches + [[] for _ in range(count - len(batches))] for batches in batches_by_rank]
