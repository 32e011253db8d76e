"""Deals a step's samples to ranks and cuts them into micro-batches. It never changes the step."""

import heapq
from dataclasses import dataclass

import numpy as np

from workflow_lib.batching.plan import Plan
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.shards.cache import Array

ATTENTION_PARITY = 4096
"""About the length at which attention costs as much as the rest of a layer."""

MicroBatches = list[list[int]]


@dataclass(frozen=True)
class Topology:
    """Data-parallel ranks, and the groups of them that hold the same lanes on their disks."""

    ranks: int
    groups: int = 1


def lane_group(lanes: Array, groups: int) -> Array:
    return lanes % groups


def cost(lengths: Array) -> Array:
    return np.asarray(lengths * (1 + lengths / ATTENTION_PARITY))


def place(plan: Plan, step: int, topology: Topology, settings: BatchingSettings) -> list[MicroBatches]:
    """Every rank gets as many micro-batches, some perhaps empty, so all make the same collective calls."""
    samples = plan.samples(step)
    groups = lane_group(plan.lanes_of(samples), topology.groups)
    hands = [
        hand
        for group in range(topology.groups)
        for hand in deal(samples[groups == group], plan.lengths, topology.ranks // topology.groups)
    ]
    return level([cut(hand, plan.lengths, settings) for hand in hands])


def deal(samples: Array, lengths: Array, ranks: int) -> list[list[int]]:
    """Longest first, each to the rank with least work so far."""
    samples = samples[np.argsort(-lengths[samples], kind="stable")]
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for sample, work in zip(samples.tolist(), cost(lengths[samples]).tolist(), strict=True):
        load, rank = loads[0]
        hands[rank].append(sample)
        heapq.heapreplace(loads, (load + work, rank))
    return hands


def cut(longest_first: list[int], lengths: Array, settings: BatchingSettings) -> MicroBatches:
    batches: MicroBatches = []
    tokens = widest = 0
    for sample, length in zip(longest_first, lengths[longest_first].tolist(), strict=True):
        tokens += length if settings.packed else widest
        if not batches or tokens > settings.micro_batch_tokens or len(batches[-1]) == settings.micro_batch_size:
            batches.append([])
            tokens = widest = length
        batches[-1].append(sample)
    return batches


def level(ranks: list[MicroBatches]) -> list[MicroBatches]:
    most = max(map(len, ranks))
    return [batches + [[] for _ in range(most - len(batches))] for batches in ranks]
