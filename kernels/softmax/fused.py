"""Implements the scaled masked softmax in Triton. A program reads its row a block at a time, so any length works."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from workflow_lib.kernels import softmax

MASK_VALUE = tl.constexpr(softmax.MASK_VALUE)
"""The score of a masked key. It is very negative but finite, so that a fully masked row is uniform and not NaN."""
MAX_BLOCK_SIZE = 2048
"""The most keys of a row that a program loads at once."""


@triton.jit
def _load_masked_scores(
    scores: tl.tensor,
    attn_mask: tl.tensor,
    columns: tl.tensor,
    keys: int,
    key_limit: int,
    scale: float,
    key_stride: int,
    MASKED: tl.constexpr,
) -> tl.tensor:
    visible = columns < key_limit
    if MASKED:
        visible = visible & (tl.load(attn_mask + columns * key_stride, mask=visible, other=0) != 0)
    values = tl.load(scores + columns, mask=visible, other=0.0).to(tl.float32) * scale
    return tl.where(columns < keys, tl.where(visible, values, MASK_VALUE), -float("inf"))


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
    """Stores the softmax of one query's scores in `attn_probs`. The strides are those of `attn_mask`."""
    row = tl.program_id(0).to(tl.int64)
    query, head, sample = row % queries, row // queries % heads, row // queries // heads
    scores += row * keys
    attn_probs += row * keys
    attn_mask += sample * batch_stride + head * head_stride + query * query_stride
    key_limit = keys - queries + query + 1 if CAUSAL else keys

    row_max, total = tl.full((), MASK_VALUE, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_masked_scores(scores, attn_mask, columns, keys, key_limit, scale, key_stride, MASKED)
        new_max = tl.maximum(row_max, tl.max(values))
        total = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(values - new_max))
        row_max = new_max
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_masked_scores(scores, attn_mask, columns, keys, key_limit, scale, key_stride, MASKED)
        tl.store(attn_probs + columns, tl.exp(values - row_max) / total, mask=columns < keys)


@triton.jit
def backward_kernel(
    attn_probs: tl.tensor, grad_output: tl.tensor, grad_input: tl.tensor, scale: float, keys: int, BLOCK: tl.constexpr
) -> None:
    """Stores the gradient of one query's scores in `grad_input`."""
    first = tl.program_id(0).to(tl.int64) * keys
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        probs = tl.load(attn_probs + first + columns, mask=columns < keys, other=0.0).to(tl.float32)
        products += probs * tl.load(grad_output + first + columns, mask=columns < keys, other=0.0).to(tl.float32)
    expected = tl.sum(products)
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        probs = tl.load(attn_probs + first + columns, mask=columns < keys, other=0.0).to(tl.float32)
        grad = tl.load(grad_output + first + columns, mask=columns < keys, other=0.0).to(tl.float32)
        tl.store(grad_input + first + columns, scale * probs * (grad - expected), mask=columns < keys)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, scale: float, attn_mask: Tensor | None, causal: bool) -> Tensor:
        """Returns the masked softmax of `scores * scale` over the keys, and saves it for `backward`."""
        probs, keys = torch.empty_like(scores), scores.shape[-1]
        mask = scores if attn_mask is None else attn_mask.view(torch.uint8).expand(scores.shape)
        ctx.scale, ctx.block = scale, min(triton.next_power_of_2(keys), MAX_BLOCK_SIZE)
        launch = forward_kernel[(scores.numel() // keys,)]
        launch(scores, mask, probs, scale, *scores.shape[1:], *mask.stride(), attn_mask is not None, causal, ctx.block)
        ctx.save_for_backward(probs)
        return probs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradient of the scores, from the saved probabilities alone."""
        (probs,) = ctx.saved_tensors
        grad_output, grad_input, keys = grad_output.contiguous(), torch.empty_like(probs), probs.shape[-1]
        backward_kernel[(probs.numel() // keys,)](probs, grad_output, grad_input, ctx.scale, keys, ctx.block)
        return grad_input, None, None, None


def scaled_softmax(scores: Tensor, scale: float, attn_mask: Tensor | None, causal: bool) -> Tensor:
    """Returns the softmax of `scores * scale` over the last dimension, without the keys that are False in the mask.

    `scores` is (batch, heads, queries, keys). With `causal`, later keys are masked too, aligned at the last key.
    """
    return _Softmax.apply(scores.contiguous(), float(scale), attn_mask, causal)  # type: ignore[no-any-return, no-untyped-call]
