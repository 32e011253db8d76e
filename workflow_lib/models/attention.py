"""Gives transformers an attention function for packed rows, in which no sample attends to another.

A packed row holds the tokens of several samples end to end, with no padding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.models.grouped_attention import AttentionOptions, attend_by_group
from workflow_lib.models.opaque_attention import attend_opaquely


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
    has_extra_inputs = position_bias is not None or s_aux is not None
    if query.device == varlen_attention.fused_device and not (eager or softcap or has_extra_inputs):
        return varlen_attention(query, key, value, q_row, k_row, causal, scaling, window, dropout), None
    options = AttentionOptions(causal, scaling or query.shape[-1] ** -0.5, dropout, window, softcap, eager)
    if not torch.compiler.is_compiling():
        return attend_by_group(query, key, value, q_row, k_row, options, position_bias, s_aux), None
    if has_extra_inputs or q_row is not k_row:
        return _attend_between_graphs(query, key, value, q_row, k_row, options, position_bias, s_aux), None
    return attend_opaquely(query, key, value, q_row, options), None


_attend_between_graphs = torch.compiler.disable(attend_by_group)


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


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _apply_chunks_and_temperature(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Makes Llama 4's attention chunks and its scale of the queries count from each sample's start, not the row's."""
    config, row = module.config, kwargs["packed_row"]
    if config.attn_temperature_tuning and not module.use_rope:
        kwargs["query_scale"] = torch.log1p((row.positions + 1) // config.floor_scale) * config.attn_scale + 1
    if config.layer_types[module.layer_idx] == "chunked_attention":
        kwargs["packed_row"] = row.split_samples(config.attention_chunk_size)
