"""Implements the CRF in Triton, with a program for each sequence that keeps the transition matrix in registers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from workflow_lib.core.devices import copy_to_device

NEG_INF = tl.constexpr(-1e30)
"""A finite stand-in for minus infinity, so that subtracting one such score from another gives no NaN."""
MAX_TAGS = 256
"""The most tags that the kernels accept."""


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
    """Reduces the first axis."""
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
    """Stores one sequence's log partition, and its words' alphas, normalised so that fp32 keeps their differences."""
    sequence, columns = tl.program_id(0), tl.arange(0, BLOCK)
    matrix, arriving = _load_matrix(transitions, tags, BLOCK), tl.zeros((BLOCK,), tl.float32)
    partition = tl.zeros((), tl.float64)
    for word in range(tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)):
        alpha = arriving + _load_row(emissions, word, tags, BLOCK)
        total = _logsumexp(alpha)
        partition += total.to(tl.float64)
        tl.store(alphas + word * tags + columns, alpha - total, mask=columns < tags)
        arriving = _logsumexp((alpha - total)[:, None] + matrix)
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
    """Stores one sequence's gradients, by passing each word's marginals back to the tags that lead to them."""
    sequence, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    first, last = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1) - 1
    matrix, expected = _load_matrix(transitions, tags, BLOCK), tl.zeros((BLOCK, BLOCK), tl.float32)
    marginal = tl.exp(_load_row(alphas, last, tags, BLOCK)) * tl.load(grad_output + sequence)
    for back in range(last - first):
        tl.store(grad_emissions + (last - back) * tags + columns, marginal, mask=columns < tags)
        scores = _load_row(alphas, last - back - 1, tags, BLOCK)[:, None] + matrix
        shares = tl.exp(scores - tl.max(scores, 0))
        pairs = shares * (marginal / tl.sum(shares, 0))
        expected += pairs
        marginal = tl.sum(pairs, 1)
    tl.store(grad_emissions + first * tags + columns, marginal, mask=columns < tags)
    offsets = (sequence * tags + columns[:, None]) * tags + columns[None, :]
    tl.store(grad_transitions + offsets, expected, mask=(columns[:, None] < tags) & (columns[None, :] < tags))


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
    """Stores one sequence's best tags in `path`, using `backpointers` as scratch space."""
    sequence, columns = tl.program_id(0), tl.arange(0, BLOCK)
    first, last = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1) - 1
    matrix, best = _load_matrix(transitions, tags, BLOCK), _load_row(emissions, first, tags, BLOCK)
    for word in range(first + 1, last + 1):
        scores = (best - tl.max(best, 0))[:, None] + matrix
        tl.store(backpointers + word * tags + columns, tl.argmax(scores, 0), mask=columns < tags)
        best = tl.max(scores, 0) + _load_row(emissions, word, tags, BLOCK)
    tl.debug_barrier()  # each thread now reads pointers that others wrote
    tag = tl.argmax(best, 0)
    for back in range(last - first):
        tl.store(path + last - back, tag)
        tag = tl.load(backpointers + (last - back) * tags + tag)
    tl.store(path + first, tag)


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, emissions: Tensor, transitions: Tensor, cu_seqlens: Tensor) -> Tensor:
        """Returns each sequence's logsumexp over all tag paths. `cu_seqlens` has the sequences' boundaries, from 0."""
        alphas, output = torch.empty_like(emissions), emissions.new_empty(len(cu_seqlens) - 1)
        forward_kernel[output.shape](emissions, transitions, cu_seqlens, alphas, output, **_launch_kwargs(transitions))
        ctx.save_for_backward(transitions, cu_seqlens, alphas)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradients of the emissions and of the transitions, which are summed over the sequences."""
        transitions, cu_seqlens, alphas = ctx.saved_tensors
        grad_emissions = torch.empty_like(alphas)
        grad_transitions = transitions.new_empty(len(grad_output), *transitions.shape)
        args = transitions, cu_seqlens, alphas, grad_output.contiguous(), grad_emissions, grad_transitions
        backward_kernel[grad_output.shape](*args, **_launch_kwargs(transitions))
        return grad_emissions, grad_transitions.sum(0), None


def log_partition(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    """Returns, for each of the concatenated sequences, the logsumexp of the scores of all its tag paths.

    `emissions` is (words, tags) and `transitions` is (from tag, to tag), both as log scores. `lengths` has the number
    of words in each sequence. The result is fp32 and differentiable.
    """
    return _LogPartition.apply(*_prepare_inputs(emissions, transitions, lengths))  # type: ignore[no-any-return, no-untyped-call]


def viterbi(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    """Returns each word's tag on the best path of its sequence."""
    inputs = _prepare_inputs(emissions, transitions, lengths)
    backpointers = emissions.new_empty(emissions.shape, dtype=torch.int32)
    path = emissions.new_empty(len(emissions), dtype=torch.int64)
    viterbi_kernel[(len(lengths),)](*inputs, backpointers, path, **_launch_kwargs(transitions))
    return path


def _prepare_inputs(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    cu_seqlens = copy_to_device([0, *accumulate(lengths)], emissions.device)
    return emissions.float().contiguous(), transitions.float().contiguous(), cu_seqlens


def _launch_kwargs(transitions: Tensor) -> dict[str, int]:
    if (tags := len(transitions)) > MAX_TAGS:
        raise ValueError(f"the fused CRF holds up to {MAX_TAGS} tags, not {tags}")
    block = triton.next_power_of_2(tags)
    return {"tags": tags, "BLOCK": block, "num_warps": min(16, max(1, block * block // 512))}
