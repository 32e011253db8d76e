"""A program for each sequence, which keeps the table of transitions in registers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

NEG_INF = tl.constexpr(-1e30)
MAX_TAGS = 256


@triton.jit
def _load_row(table: tl.tensor, row: tl.tensor, tags: int, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.maximum(tl.load(table + row * tags + columns, mask=columns < tags, other=NEG_INF), NEG_INF)


@triton.jit
def _load_matrix(table: tl.tensor, tags: int, BLOCK: tl.constexpr) -> tl.tensor:
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < tags) & (columns < tags)
    return tl.maximum(tl.load(table + rows * tags + columns, mask=inside, other=NEG_INF), NEG_INF)


@triton.jit
def _logsumexp(values: tl.tensor) -> tl.tensor:
    """Over the first axis."""
    top = tl.max(values, 0)
    return top + tl.log(tl.sum(tl.exp(values - top), 0))


@triton.jit
def forward_kernel(
    emissions: tl.tensor,
    transitions: tl.tensor,
    cu_seqlens: tl.tensor,
    alphas: tl.tensor,
    log_partitions: tl.tensor,
    tags: int,
    BLOCK: tl.constexpr,
) -> None:
    """Each word's alphas are normalised, or fp32 would lose their differences in a long sequence."""
    sequence, columns = tl.program_id(0), tl.arange(0, BLOCK)
    moves, reach = _load_matrix(transitions, tags, BLOCK), tl.zeros((BLOCK,), tl.float32)
    partition = tl.zeros((), tl.float64)
    for word in range(tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)):
        alpha = reach + _load_row(emissions, word, tags, BLOCK)
        total = _logsumexp(alpha)
        partition += total.to(tl.float64)
        tl.store(alphas + word * tags + columns, alpha - total, mask=columns < tags)
        reach = _logsumexp((alpha - total)[:, None] + moves)
    tl.store(log_partitions + sequence, partition.to(tl.float32))


@triton.jit
def backward_kernel(
    transitions: tl.tensor,
    cu_seqlens: tl.tensor,
    alphas: tl.tensor,
    grad_output: tl.tensor,
    grad_emissions: tl.tensor,
    grad_transitions: tl.tensor,
    tags: int,
    BLOCK: tl.constexpr,
) -> None:
    """A word's marginal is handed back to the tags before it, in proportion to how each leads there."""
    sequence, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    first, last = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1) - 1
    moves, expected = _load_matrix(transitions, tags, BLOCK), tl.zeros((BLOCK, BLOCK), tl.float32)
    marginal = tl.exp(_load_row(alphas, last, tags, BLOCK)) * tl.load(grad_output + sequence)
    for back in range(last - first):
        tl.store(grad_emissions + (last - back) * tags + columns, marginal, mask=columns < tags)
        ways = _load_row(alphas, last - back - 1, tags, BLOCK)[:, None] + moves
        shares = tl.exp(ways - tl.max(ways, 0))
        pairs = shares * (marginal / tl.sum(shares, 0))
        expected += pairs
        marginal = tl.sum(pairs, 1)
    tl.store(grad_emissions + first * tags + columns, marginal, mask=columns < tags)
    places = (sequence * tags + columns[:, None]) * tags + columns[None, :]
    tl.store(grad_transitions + places, expected, mask=(columns[:, None] < tags) & (columns[None, :] < tags))


@triton.jit
def viterbi_kernel(
    emissions: tl.tensor,
    transitions: tl.tensor,
    cu_seqlens: tl.tensor,
    backpointers: tl.tensor,
    path: tl.tensor,
    tags: int,
    BLOCK: tl.constexpr,
) -> None:
    sequence, columns = tl.program_id(0), tl.arange(0, BLOCK)
    first, last = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1) - 1
    moves, best = _load_matrix(transitions, tags, BLOCK), _load_row(emissions, first, tags, BLOCK)
    for word in range(first + 1, last + 1):
        ways = (best - tl.max(best, 0))[:, None] + moves
        tl.store(backpointers + word * tags + columns, tl.argmax(ways, 0), mask=columns < tags)
        best = tl.max(ways, 0) + _load_row(emissions, word, tags, BLOCK)
    tl.debug_barrier()  # each thread now reads pointers that others wrote
    tag = tl.argmax(best, 0)
    for back in range(last - first):
        tl.store(path + last - back, tag)
        tag = tl.load(backpointers + (last - back) * tags + tag)
    tl.store(path + first, tag)


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, emissions: Tensor, between: Tensor, bounds: Tensor) -> Tensor:
        alphas, partitions = torch.empty_like(emissions), emissions.new_empty(len(bounds) - 1)
        forward_kernel[partitions.shape](emissions, between, bounds, alphas, partitions, **_launch_kwargs(between))
        context.save_for_backward(between, bounds, alphas)
        return partitions

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        between, bounds, alphas = context.saved_tensors
        to_emissions, to_between = torch.empty_like(alphas), between.new_empty(len(incoming), *between.shape)
        backward_kernel[incoming.shape](
            between, bounds, alphas, incoming.contiguous(), to_emissions, to_between, **_launch_kwargs(between)
        )
        return to_emissions, to_between.sum(0), None


def log_partition(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    partitions: Tensor = _LogPartition.apply(*_prepare_inputs(emissions, transitions, lengths))  # type: ignore[no-untyped-call]
    return partitions


def viterbi(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    came_from = torch.empty(emissions.shape, dtype=torch.int32, device=emissions.device)
    path = torch.empty(len(emissions), dtype=torch.int64, device=emissions.device)
    viterbi_kernel[(len(lengths),)](
        *_prepare_inputs(emissions, transitions, lengths), came_from, path, **_launch_kwargs(transitions)
    )
    return path


def _prepare_inputs(emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    bounds = torch.tensor([0, *accumulate(lengths)], device=emissions.device)
    return emissions.float().contiguous(), between.float().contiguous(), bounds


def _launch_kwargs(between: Tensor) -> dict[str, int]:
    if (tags := len(between)) > MAX_TAGS:
        raise ValueError(f"it holds up to {MAX_TAGS} tags, not {tags}")
    block = triton.next_power_of_2(tags)
    return {"tags": tags, "BLOCK": block, "num_warps": min(16, max(1, block * block // 512))}
