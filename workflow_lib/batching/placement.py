"""Deals a step's samples to ranks and cuts them into micro-batches. It never changes the step."""

import heapq
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from workflow_lib.batching.plan import Plan
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.arrays import Array

ATTENTION_BREAK_EVEN_LENGTH = 4096
"""About the length at which attention costs as much as the rest of a layer."""

MicroBatches = list[list[int]]


@dataclass(frozen=True)
class Topology:
    """Data-parallel ranks, and the groups of them that hold the same lanes on their disks."""

    num_ranks: int
    num_groups: int = 1


def lanes_to_groups(lanes: Array, num_groups: int) -> Array:
    return lanes % num_groups


def estimate_cost(lengths: Array) -> Array:
    return np.asarray(lengths * (1 + lengths / ATTENTION_BREAK_EVEN_LENGTH))


def assign_microbatches(plan: Plan, step: int, topology: Topology, settings: BatchingSettings) -> list[MicroBatches]:
    """Every rank gets as many micro-batches, some perhaps empty, so all make the same collective calls."""
    samples = plan.step_samples(step)
    shares = [samples]
    if topology.num_groups > 1:
        groups = lanes_to_groups(plan.sample_lanes(samples), topology.num_groups)
        shares = [samples[groups == group] for group in range(topology.num_groups)]
    hands = [
        hand
        for share in shares
        for hand in partition_by_cost(share, plan.lengths, topology.num_ranks // topology.num_groups)
    ]
    return pad_microbatches([split_microbatches(hand, plan.lengths, settings) for hand in hands])


def partition_by_cost(samples: Array, lengths: Array, num_ranks: int) -> list[list[int]]:
    """Longest first, each to the rank with least work so far."""
    samples = samples.take((-lengths.take(samples)).argsort(kind="stable"))
    if num_ranks == 1:
        return [samples.tolist()]
    hands: list[list[int]] = [[] for _ in range(num_ranks)]
    loads = [(0.0, rank) for rank in range(num_ranks)]
    for sample, work in zip(samples.tolist(), estimate_cost(lengths[samples]).tolist(), strict=True):
        load, rank = loads[0]
        hands[rank].append(sample)
        heapq.heapreplace(loads, (load + work, rank))
    return hands


def split_microbatches(longest_first: list[int], lengths: Array, settings: BatchingSettings) -> MicroBatches:
    """Each as full as the limits allow, and with at least one sample."""
    sizes, room = lengths[longest_first].tolist(), settings.micro_batch_tokens
    batches, totals, start = MicroBatches(), [0, *accumulate(sizes)], 0
    while start < len(sizes):
        fitting = bisect_right(totals, totals[start] + room) - 1 - start if settings.packed else room // sizes[start]
        count = max(1, min(fitting, settings.micro_batch_size or fitting))
        batches.append(longest_first[start : (start := start + count)])
    return batches


def pad_microbatches(batches_by_rank: list[MicroBatches]) -> list[MicroBatches]:
    most = max(map(len, batches_by_rank))
    return [batches + [[] for _ in range(most - len(batches))] for batches in batches_by_rank]
