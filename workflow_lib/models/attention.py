"""Gives transformers an attention function for packed rows, in which no sample attends to another.

A packed row holds the tokens of several samples end to end, with no padding.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.kernels.attention.blockwise import attend_in_blocks, attend_with_cap_or_sinks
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
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    query_scale: Tensor | None = None,
    eager: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Computes attention within each sample of a packed row, with the signature of transformers' `AttentionInterface`.

    `attention_mask` is ignored: `packed_row` gives the samples' bounds, and `decoder_row` gives them for the decoder of
    an encoder-decoder model. A query sees only keys that are fewer than `sliding_window` positions away. `softcap`
    bounds the scores, `s_aux` has each head's attention sink, and `query_scale` has a factor for each token's query.
    `eager` uses explicit matrix products and the softmax kernel in place of torch's SDPA.
    """
    causal = bool(getattr(module, "is_causal", False))
    q_row = decoder_row if decoder_row and getattr(module, "is_decoder", False) else packed_row
    k_row = q_row if causal else packed_row
    window = sliding_window or getattr(module, "sliding_window", None)  # Qwen2-MoE does not pass its window
    window = window if window and window < k_row.max_length else None
    if query_scale is not None:
        query = (query * query_scale[:, None]).to(query.dtype)
    has_cap_or_sinks = bool(softcap) or s_aux is not None
    if not (eager or dropout or position_bias is not None or has_cap_or_sinks):
        return varlen_attention(query, key, value, q_row, k_row, causal, scaling, window), None
    # torch has no fused CPU kernel with dropout, so eager attention loses nothing there.
    attend = _eager_attention if eager or (dropout and query.device.type == "cpu") else _sdpa_attention
    scale, outputs = scaling or query.shape[-1] ** -0.5, []

    def attend_block(qkv: Sequence[Tensor], mask: Tensor) -> Tensor:
        if has_cap_or_sinks:
            return attend_with_cap_or_sinks(qkv, mask, scale, softcap, s_aux, dropout)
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
    return q_row.unpad_groups(outputs), None


def use_packed_attention(model: PreTrainedModel, eager: bool = False) -> None:
    """Makes `packed_attention` the attention implementation of the model and of every model nested in it.

    From then on, a forward pass needs the argument `packed_row`. `eager` is as in `packed_attention`.
    """
    name = "shardline_packed_softmax" if eager else "shardline_packed"
    AttentionInterface.register(name, partial(packed_attention, eager=eager))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):  # T5's stacks have configs of their own
            module.set_attn_implementation(name)
        elif hasattr(module, "has_relative_attention_bias"):
            module.register_forward_pre_hook(_limit_position_bias, with_kwargs=True)
        elif hasattr(module, "attn_temperature_tuning"):
            vars(module)["attn_temperature_tuning"] = False  # it would count positions from the row's start
            module.register_forward_pre_hook(_apply_chunks_and_temperature, with_kwargs=True)


def _limit_position_bias(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Hands T5's attention a position bias for the longest sample, or it would compute one for the whole row."""
    if "packed_row" in kwargs and kwargs.get("position_bias") is None:
        length = kwargs["decoder_row" if module.is_decoder else "packed_row"].max_length
        has_bias = module.has_relative_attention_bias
        kwargs["position_bias"] = module.compute_bias(length, length) if has_bias else torch.zeros(())


def _apply_chunks_and_temperature(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Makes Llama 4's attention chunks and its scale of the queries count from each sample's start, not the row's."""
    config, row = module.config, kwargs["packed_row"]
    if config.attn_temperature_tuning and not module.use_rope:
        kwargs["query_scale"] = torch.log1p((row.positions + 1) // config.floor_scale) * config.attn_scale + 1
    if config.layer_types[module.layer_idx] == "chunked_attention":
        kwargs["packed_row"] = row.split_samples(config.attention_chunk_size)


def _sdpa_attention(
    qkv: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    query, key, value = qkv
    if bias is not None:
        mask = torch.ones_like(bias[0, 0], dtype=torch.bool).tril() if causal else mask
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    is_causal, is_gqa = causal and mask is None, query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=is_gqa)


def _eager_attention(
    qkv: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    query, key, value = qkv
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
    scores = query @ key.mT
    attn_probs = scaled_softmax(scores if bias is None else scores.add(bias, alpha=1 / scale), scale, mask, causal)
    return fast_dropout(attn_probs, dropout) @ value
