"""A program for each row, which goes over it a block at a time, so that no length is too great."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from workflow_lib.kernels import softmax

MASK_VALUE = tl.constexpr(softmax.MASK_VALUE)
MAX_BLOCK_SIZE = 2048


@triton.jit
def _load_masked_scores(
    scores: tl.tensor,
    visible: tl.tensor,
    columns: tl.tensor,
    keys: int,
    reach: int,
    scale: float,
    key_stride: int,
    MASKED: tl.constexpr,
) -> tl.tensor:
    shown = columns < reach
    if MASKED:
        shown = shown & (tl.load(visible + columns * key_stride, mask=shown, other=0) != 0)
    values = tl.load(scores + columns, mask=shown, other=0.0).to(tl.float32) * scale
    return tl.where(columns < keys, tl.where(shown, values, MASK_VALUE), -float("inf"))


@triton.jit
def forward_kernel(
    scores: tl.tensor,
    attn_mask: tl.tensor,
    attn_probs: tl.tensor,
    scale: float,
    heads: int,
    queries: int,
    keys: int,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    query_stride: tl.int64,
    key_stride: int,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    query, head, sample = row % queries, row // queries % heads, row // queries // heads
    scores += row * keys
    attn_probs += row * keys
    attn_mask += sample * batch_stride + head * head_stride + query * query_stride
    reach = keys - queries + query + 1 if CAUSAL else keys

    top, total = tl.full((), MASK_VALUE, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, keys, BLOCK):
        values = _load_masked_scores(
            scores, attn_mask, start + tl.arange(0, BLOCK), keys, reach, scale, key_stride, MASKED
        )
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_masked_scores(scores, attn_mask, columns, keys, reach, scale, key_stride, MASKED)
        tl.store(attn_probs + columns, tl.exp(values - top) / total, mask=columns < keys)


@triton.jit
def backward_kernel(
    attn_probs: tl.tensor, grad_output: tl.tensor, grad_input: tl.tensor, scale: float, keys: int, BLOCK: tl.constexpr
) -> None:
    first = tl.program_id(0).to(tl.int64) * keys
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        chance = tl.load(attn_probs + first + columns, mask=columns < keys, other=0.0).to(tl.float32)
        products += chance * tl.load(grad_output + first + columns, mask=columns < keys, other=0.0).to(tl.float32)
    expected = tl.sum(products)
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        chance = tl.load(attn_probs + first + columns, mask=columns < keys, other=0.0).to(tl.float32)
        slope = tl.load(grad_output + first + columns, mask=columns < keys, other=0.0).to(tl.float32)
        tl.store(grad_input + first + columns, scale * chance * (slope - expected), mask=columns < keys)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, scale: float, visible: Tensor | None, causal: bool) -> Tensor:
        chances, keys = torch.empty_like(scores), scores.shape[-1]
        mask = scores if visible is None else visible.view(torch.uint8).expand(scores.shape)
        context.scale, context.block = scale, min(triton.next_power_of_2(keys), MAX_BLOCK_SIZE)
        forward_kernel[(scores.numel() // keys,)](
            scores, mask, chances, scale, *scores.shape[1:], *mask.stride(), visible is not None, causal, context.block
        )
        context.save_for_backward(chances)
        return chances

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        (chances,) = context.saved_tensors
        outgoing, keys = torch.empty_like(chances), chances.shape[-1]
        backward_kernel[(chances.numel() // keys,)](
            chances, incoming.contiguous(), outgoing, context.scale, keys, context.block
        )
        return outgoing, None, None, None


def scaled_softmax(scores: Tensor, scale: float, attn_mask: Tensor | None, causal: bool) -> Tensor:
    chances: Tensor = _Softmax.apply(scores.contiguous(), float(scale), attn_mask, causal)  # type: ignore[no-untyped-call]
    return chances
