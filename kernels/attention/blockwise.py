"""Computes attention for one block of queries at a time, for the variants that torch's fused kernels lack.

These are sliding windows, soft caps and attention sinks. No tensor grows with the square of a sample's length.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

QUERY_BLOCK_SIZE = 256
"""The number of a sample's queries whose attention is computed at once."""

MaskedAttention = Callable[[Sequence[Tensor], Tensor], Tensor]
"""Takes a query, key and value, and a mask that is False where a query must not see a key, and returns the output."""


def attend_in_blocks(
    attend: MaskedAttention, qkv: Sequence[Tensor], key_mask: Tensor | None, causal: bool, window: int | None
) -> Tensor:
    """Computes self-attention by calling `attend` with each block of queries and only the keys that it can see.

    The query, key, value and result are (samples, heads, length, head size). `key_mask` is (samples, 1, 1, length), and
    is False for padding. With a `window`, a query sees only the keys that are fewer than `window` positions away.
    """
    query, key, value = qkv
    if (repeats := query.shape[1] // key.shape[1]) > 1:  # on a GPU, SDPA's kernel for masks cannot share key heads
        key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
    length, outputs = query.shape[2], []
    positions, reach = torch.arange(length, device=query.device), (window or length) - 1
    for start in range(0, length, QUERY_BLOCK_SIZE):
        rows = slice(start, start + QUERY_BLOCK_SIZE)
        columns = slice(max(0, start - reach), rows.stop + (0 if causal else reach))
        distance = (positions[rows, None] - positions[columns])[None, None]
        mask = (distance <= reach) & (distance >= (0 if causal else -reach))
        if key_mask is not None:  # a padding token still sees itself, since a softmax over no key is NaN
            mask = mask & (key_mask[..., columns] | (distance == 0))
        outputs.append(attend((query[:, :, rows], key[:, :, columns], value[:, :, columns]), mask))
    return torch.cat(outputs, dim=2)


def attend_with_cap_or_sinks(
    qkv: Sequence[Tensor], mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None, dropout: float
) -> Tensor:
    """Computes masked attention with Gemma 2's soft cap on the scores, or with gpt-oss's sinks.

    `sinks` has one more score for each head, which takes part in the softmax and has no value. The scores are not kept
    for the backward pass, which computes them again.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
        scores = (query @ key.mT).float() * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.masked_fill(~mask, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        attn_probs = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
        return functional.dropout(attn_probs, dropout) @ value

    if not torch.is_grad_enabled():
        return attend(qkv[0], qkv[1], qkv[2], mask, sinks)
    output: Tensor = checkpoint(attend, *qkv, mask, sinks, use_reentrant=False, preserve_rng_state=bool(dropout))
    return output
