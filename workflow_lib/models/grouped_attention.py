"""Computes attention on a packed row by padding groups of samples of similar length, for any device and variant.

A packed row holds the tokens of several samples end to end, with no padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workflow_lib.kernels.attention.blockwise import attend_in_blocks, attend_with_cap_or_sinks
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.kernels.attention.sdpa import sdpa
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.models.dropout import dropout as fast_dropout

MAX_FP32_LENGTH_ON_CPU = 128
"""A CPU attends to samples up to this length in fp32. In half precision, oneDNN generates code for each new shape of
a product, which takes several times as long as so small a product does."""


class AttentionOptions(NamedTuple):
    """Holds the plain values that say which variant of attention a layer computes."""

    causal: bool
    scale: float
    dropout: float
    window: int | None
    """A query sees only the keys that are fewer than this many positions away."""
    softcap: float | None
    """Gemma 2's bound on the scores."""
    eager: bool
    """Whether explicit matrix products and the softmax kernel take the place of torch's SDPA."""


def attend_by_group(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_row: PackedRow,
    k_row: PackedRow,
    options: AttentionOptions,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends within each sample, from (1, heads, tokens, size) to (1, tokens, heads, size).

    `q_row` and `k_row` give the samples' bounds among the queries and the keys. They differ only in cross-attention.
    `position_bias` is T5's, and `sinks` has gpt-oss's extra score for each head.
    """
    causal, scale, dropout, window, softcap, eager = options
    has_cap_or_sinks, outputs = bool(softcap) or sinks is not None, []
    # torch has no fused CPU kernel with dropout, so eager attention loses nothing there.
    attend = _eager_attention if eager or (dropout and query.is_cpu) else _sdpa_attention

    def attend_block(qkv: Sequence[Tensor], mask: Tensor) -> Tensor:
        if has_cap_or_sinks:
            return attend_with_cap_or_sinks(qkv, mask, scale, softcap, sinks, dropout)
        return attend(qkv, mask, None, False, scale, dropout)

    padded = zip(q_row.pad_groups(query), k_row.pad_groups(key), k_row.pad_groups(value), strict=True)
    for group, qkv in zip(k_row.groups, padded, strict=True):
        mask = None if causal else group.attn_mask  # padding comes last, so causal attention never reaches it
        length = group.max_length
        if has_cap_or_sinks or (window and window < length):
            outputs.append(attend_in_blocks(attend_block, qkv, mask, causal, window))
        else:
            bias = position_bias[..., :length, :length] if position_bias is not None and q_row is k_row else None
            outputs.append(attend(qkv, mask, bias, causal, scale, dropout))
    return q_row.unpad_groups(outputs)


def _sdpa_attention(
    qkv: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    if bias is not None:
        mask = torch.ones_like(bias[0, 0], dtype=torch.bool).tril() if causal else mask
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    return sdpa(qkv, mask, causal and mask is None, scale, dropout)


def _eager_attention(
    qkv: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    query, key, value = qkv
    if query.is_cpu and value.dtype != torch.float32 and query.shape[2] <= MAX_FP32_LENGTH_ON_CPU:
        with torch.autocast("cpu", enabled=False):
            return _eager_attention([each.float() for each in qkv], mask, bias, causal, scale, dropout).to(value.dtype)
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
    scores = query @ key.mT
    attn_probs = scaled_softmax(scores if bias is None else scores.add(bias, alpha=1 / scale), scale, mask, causal)
    return fast_dropout(attn_probs, dropout) @ value
