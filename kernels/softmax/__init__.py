"""Computes Megatron's scaled masked softmax and its causal softmax, for any length and shape."""

from typing import Any

import torch
from torch import Tensor

from workflow_lib.kernels.operation import KernelOp, Workload

MASK_VALUE = -1e30
"""The score of a masked key. It is finite, so that a fully masked row is uniform, as in Megatron, and not NaN."""


def scaled_softmax_reference(scores: Tensor, scale: float, attn_mask: Tensor | None, causal: bool) -> Tensor:
    """Returns the softmax of `scores * scale` over the keys of (batch, heads, queries, keys), in the scores' dtype.

    `attn_mask` broadcasts to that shape, and is False for masked keys. A causal mask is aligned at the last key.
    """
    if causal:
        queries, keys = scores.shape[-2:]
        earlier = torch.ones(queries, keys, dtype=torch.bool, device=scores.device).tril(keys - queries)
        attn_mask = earlier if attn_mask is None else attn_mask & earlier
    bias = torch.zeros(1, device=scores.device) if attn_mask is None else torch.where(attn_mask, 0.0, MASK_VALUE)
    return bias.add(scores, alpha=scale).softmax(-1).to(scores.dtype)


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    length = min(work.max_length, 1024)  # its float64 copies must fit beside the model
    samples = max(1, work.num_tokens // length)
    attn_mask = None if work.causal else work.randn(samples, 1, 1, length) > -1
    return work.randn(samples, work.num_heads, length, length), 0.5, attn_mask, work.causal


scaled_softmax = KernelOp("softmax", scaled_softmax_reference, f"{__name__}.fused:scaled_softmax", _example_inputs)
"""The operation to call as `scaled_softmax_reference` is called. It runs compiled once that is enabled."""
