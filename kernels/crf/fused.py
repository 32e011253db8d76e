"""A program for each sequence, which keeps the table of transitions in registers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

NEVER = tl.constexpr(-1e30)
MOST_TAGS = 256


@triton.jit
def _row(table: tl.tensor, row: tl.tensor, tags: int, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.maximum(tl.load(table + row * tags + columns, mask=columns < tags, other=NEVER), NEVER)


@triton.jit
def _square(table: tl.tensor, tags: int, BLOCK: tl.constexpr) -> tl.tensor:
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < tags) & (columns < tags)
    return tl.maximum(tl.load(table + rows * tags + columns, mask=inside, other=NEVER), NEVER)


@triton.jit
def _logsumexp(values: tl.tensor) -> tl.tensor:
    """Over the first axis."""
    top = tl.max(values, 0)
    return top + tl.log(tl.sum(tl.exp(values - top), 0))


@triton.jit
def forward_kernel(
    emissions: tl.tensor,
    between: tl.tensor,
    bounds: tl.tensor,
    alphas: tl.tensor,
    partitions: tl.tensor,
    tags: int,
    BLOCK: tl.constexpr,
) -> None:
    """Each word's alphas are normalised, or fp32 would lose their differences in a long sequence."""
    sequence, columns = tl.program_id(0), tl.arange(0, BLOCK)
    moves, reach = _square(between, tags, BLOCK), tl.zeros((BLOCK,), tl.float32)
    partition = tl.zeros((), tl.float64)
    for word in range(tl.load(bounds + sequence), tl.load(bounds + sequence + 1)):
        alpha = reach + _row(emissions, word, tags, BLOCK)
        total = _logsumexp(alpha)
        partition += total.to(tl.float64)
        tl.store(alphas + word * tags + columns, alpha - total, mask=columns < tags)
        reach = _logsumexp((alpha - total)[:, None] + moves)
    tl.store(partitions + sequence, partition.to(tl.float32))


@triton.jit
def backward_kernel(
    between: tl.tensor,
    bounds: tl.tensor,
    alphas: tl.tensor,
    incoming: tl.tensor,
    to_emissions: tl.tensor,
    to_between: tl.tensor,
    tags: int,
    BLOCK: tl.constexpr,
) -> None:
    """A word's marginal is handed back to the tags before it, in proportion to how each leads there."""
    sequence, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    first, last = tl.load(bounds + sequence), tl.load(bounds + sequence + 1) - 1
    moves, expected = _square(between, tags, BLOCK), tl.zeros((BLOCK, BLOCK), tl.float32)
    marginal = tl.exp(_row(alphas, last, tags, BLOCK)) * tl.load(incoming + sequence)
    for back in range(last - first):
        tl.store(to_emissions + (last - back) * tags + columns, marginal, mask=columns < tags)
        ways = _row(alphas, last - back - 1, tags, BLOCK)[:, None] + moves
        shares = tl.exp(ways - tl.max(ways, 0))
        pairs = shares * (marginal / tl.sum(shares, 0))
        expected += pairs
        marginal = tl.sum(pairs, 1)
    tl.store(to_emissions + first * tags + columns, marginal, mask=columns < tags)
    places = (sequence * tags + columns[:, None]) * tags + columns[None, :]
    tl.store(to_between + places, expected, mask=(columns[:, None] < tags) & (columns[None, :] < tags))


@triton.jit
def viterbi_kernel(
    emissions: tl.tensor,
    between: tl.tensor,
    bounds: tl.tensor,
    came_from: tl.tensor,
    path: tl.tensor,
    tags: int,
    BLOCK: tl.constexpr,
) -> None:
    sequence, columns = tl.program_id(0), tl.arange(0, BLOCK)
    first, last = tl.load(bounds + sequence), tl.load(bounds + sequence + 1) - 1
    moves, best = _square(between, tags, BLOCK), _row(emissions, first, tags, BLOCK)
    for word in range(first + 1, last + 1):
        ways = (best - tl.max(best, 0))[:, None] + moves
        tl.store(came_from + word * tags + columns, tl.argmax(ways, 0), mask=columns < tags)
        best = tl.max(ways, 0) + _row(emissions, word, tags, BLOCK)
    tl.debug_barrier()  # each thread now reads pointers that others wrote
    tag = tl.argmax(best, 0)
    for back in range(last - first):
        tl.store(path + last - back, tag)
        tag = tl.load(came_from + (last - back) * tags + tag)
    tl.store(path + first, tag)


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, emissions: Tensor, between: Tensor, bounds: Tensor) -> Tensor:
        alphas, partitions = torch.empty_like(emissions), emissions.new_empty(len(bounds) - 1)
        forward_kernel[partitions.shape](emissions, between, bounds, alphas, partitions, **_sizes(between))
        context.save_for_backward(between, bounds, alphas)
        return partitions

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        between, bounds, alphas = context.saved_tensors
        to_emissions, to_between = torch.empty_like(alphas), between.new_empty(len(incoming), *between.shape)
        backward_kernel[incoming.shape](
            between, bounds, alphas, incoming.contiguous(), to_emissions, to_between, **_sizes(between)
        )
        return to_emissions, to_between.sum(0), None


def log_partition(emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> Tensor:
    partitions: Tensor = _LogPartition.apply(*_prepared(emissions, between, lengths))  # type: ignore[no-untyped-call]
    return partitions


def viterbi(emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> Tensor:
    came_from = torch.empty(emissions.shape, dtype=torch.int32, device=emissions.device)
    path = torch.empty(len(emissions), dtype=torch.int64, device=emissions.device)
    viterbi_kernel[(len(lengths),)](*_prepared(emissions, between, lengths), came_from, path, **_sizes(between))
    return path


def _prepared(emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    bounds = torch.tensor([0, *accumulate(lengths)], device=emissions.device)
    return emissions.float().contiguous(), between.float().contiguous(), bounds


def _sizes(between: Tensor) -> dict[str, int]:
    if (tags := len(between)) > MOST_TAGS:
        raise ValueError(f"it holds up to {MOST_TAGS} tags, not {tags}")
    block = triton.next_power_of_2(tags)
    return {"tags": tags, "BLOCK": block, "num_warps": min(16, max(1, block * block // 512))}
