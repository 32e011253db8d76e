"""The attention function that transformers calls on a packed row, in which no sample sees another."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel

from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.models.dropout import dropout as fast_dropout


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
    eager: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    causal = bool(getattr(module, "is_causal", False))
    asking = decoder_row if decoder_row and getattr(module, "is_decoder", False) else packed_row
    asked = asking if causal else packed_row
    if not (eager or dropout or position_bias is not None):
        return varlen_attention(query, key, value, asking, asked, causal, scaling), None
    # torch has no fused CPU kernel with dropout, so spelling it out there loses nothing.
    attend = _eager_attention if eager or (dropout and query.device.type == "cpu") else _sdpa_attention
    scale, parts = scaling or query.shape[-1] ** -0.5, []
    for group, *states in zip(
        asked.groups, asking.pad_groups(query), asked.pad_groups(key), asked.pad_groups(value), strict=True
    ):
        visible = None if causal else group.attn_mask  # padding comes last, so causal attention never reaches it
        bias = (
            position_bias[..., : group.max_length, : group.max_length]
            if position_bias is not None and asking is asked
            else None
        )
        parts.append(attend(states, visible, bias, causal, scale, dropout))
    return asking.unpad_groups(parts), None


def use_packed_attention(model: PreTrainedModel, eager: bool = False) -> None:
    name = "shardline_packed" + "_softmax" * eager
    AttentionInterface.register(name, partial(packed_attention, eager=eager))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):  # T5's stacks have configs of their own
            module.set_attn_implementation(name)
        elif hasattr(module, "has_relative_attention_bias"):
            module.register_forward_pre_hook(_limit_position_bias, with_kwargs=True)


def _limit_position_bias(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    """Before T5's attention, which would compute a bias for the whole row's square. The longest sample's will do."""
    if "packed_row" in keywords and keywords.get("position_bias") is None:
        longest = keywords["decoder_row" if module.is_decoder else "packed_row"].max_length
        has_own = module.has_relative_attention_bias
        keywords["position_bias"] = module.compute_bias(longest, longest) if has_own else torch.zeros(())


def _sdpa_attention(
    states: list[Tensor], visible: Tensor | None, bias: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    (query, key, value), mask = states, visible
    if bias is not None:
        visible = torch.ones_like(bias[0, 0], dtype=torch.bool).tril() if causal else visible
        mask = bias if visible is None else torch.where(visible, bias, -torch.inf)
    return functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        causal and mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )


def _eager_attention(
    states: list[Tensor], visible: Tensor | None, bias: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    query, key, value = states
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(sharing, dim=1) for each in (key, value))
    scores = query @ key.mT
    chances = scaled_softmax(scores if bias is None else scores.add(bias, alpha=1 / scale), scale, visible, causal)
    return fast_dropout(chances, dropout) @ value
