"""Attention over a packed row, in which no sample sees another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from workflow_lib.models.dropout import dropout as fast_dropout
from workflow_lib.shards.cache import Array

PACKED_ATTENTION = "shardline_packed"
SHORTEST_IN_GROUP = 0.75
"""Of the group's longest sample. Bounds the padding; a row then needs few attention calls, not one a sample."""


@dataclass(frozen=True)
class Group:
    samples: int
    width: int
    is_real: Tensor | None


class PackedRow:
    """Samples of similar length attend in one padded call, so memory is linear in the row's length."""

    def __init__(self, lengths: Sequence[int], device: torch.device, like: "PackedRow | None" = None) -> None:
        """A decoder's row is grouped `like` its encoder's, so that each sample can attend to its source."""
        sizes = np.array(lengths)
        starts = np.cumsum(sizes) - sizes
        self.longest = int(sizes.max())
        self.groups: list[Group] = []
        self._members: list[Array] = like._members if like else list(_similar(sizes))
        slots, real = [], []
        for members in self._members:
            width = int(sizes[members].max())
            is_real = np.arange(width) < sizes[members, None]
            slots.append((starts[members, None] + np.arange(width) * is_real).ravel())
            real.append(is_real.ravel())
            mask = None if is_real.all() else torch.as_tensor(is_real[:, None, None], device=device)
            self.groups.append(Group(len(members), width, mask))
        source, kept = np.concatenate(slots), np.flatnonzero(np.concatenate(real))
        self._source = torch.as_tensor(source, device=device)
        self._slot_of_token = torch.as_tensor(kept[np.argsort(source[kept])], device=device)

    def spread(self, states: Tensor) -> list[Tensor]:
        """From (1, heads, tokens, size) to a (samples, heads, width, size) for each group."""
        padded = states[0].transpose(0, 1).index_select(0, self._source)
        parts = padded.split([group.samples * group.width for group in self.groups])
        return [
            part.unflatten(0, (group.samples, group.width)).transpose(1, 2)
            for group, part in zip(self.groups, parts, strict=True)
        ]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Back to (1, tokens, heads, size), as transformers expects of an attention function."""
        padded = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return padded.index_select(0, self._slot_of_token)[None]


def _similar(sizes: Array) -> Iterator[Array]:
    waiting = np.argsort(-sizes, kind="stable")
    while len(waiting):
        members, waiting = np.split(waiting, [(sizes[waiting] >= SHORTEST_IN_GROUP * sizes[waiting[0]]).sum()])
        yield members


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_row: PackedRow,
    decoder_row: PackedRow | None = None,
    position_bias: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    causal = bool(getattr(module, "is_causal", False))
    asking = decoder_row if decoder_row and getattr(module, "is_decoder", False) else packed_row
    asked = asking if causal else packed_row
    attend = (
        _attend_with_fast_dropout if dropout and query.device.type == "cpu" else functional.scaled_dot_product_attention
    )
    parts = []
    for group, *states in zip(asked.groups, asking.spread(query), asked.spread(key), asked.spread(value), strict=True):
        mask = None if causal else group.is_real  # padding comes last, so causal attention never reaches it
        if position_bias is not None and asking is asked:
            bias = position_bias[..., : group.width, : group.width]
            visible = torch.ones_like(bias[0, 0], dtype=torch.bool).tril() if causal else mask
            mask = bias if visible is None else torch.where(visible, bias, -torch.inf)
        options: dict[str, Any] = {"is_causal": causal and mask is None, "enable_gqa": query.shape[1] != key.shape[1]}
        parts.append(attend(*states, attn_mask=mask, dropout_p=dropout, scale=scaling, **options))
    return asking.join(parts), None


def bound_position_bias(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    """Before T5's attention, which would compute a bias for the whole row's square. The longest sample's will do."""
    if "packed_row" in keywords and keywords.get("position_bias") is None:
        longest = keywords["decoder_row" if module.is_decoder else "packed_row"].longest
        has_own = module.has_relative_attention_bias
        keywords["position_bias"] = module.compute_bias(longest, longest) if has_own else torch.zeros(())


def _attend_with_fast_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Tensor | None,
    is_causal: bool,
    dropout_p: float,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """torch has no fused CPU kernel with dropout either, so spelling it out loses nothing."""
    if enable_gqa:
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if visible is not None:
        scores += visible if visible.is_floating_point() else torch.where(visible, 0.0, -torch.inf)
    return fast_dropout(scores.softmax(-1), dropout_p) @ value


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
