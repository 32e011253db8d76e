"""torch's variable-length flash attention. It takes 16-bit states, and has no dropout and no bias."""

from typing import cast

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from workflow_lib.kernels.attention.packed_row import PackedRow


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_row: PackedRow,
    key_row: PackedRow,
    causal: bool,
    scale: float | None,
) -> Tensor:
    # Under autocast, rotary positions leave the query and the key in fp32.
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else value.dtype
    query, key, value = (states[0].transpose(0, 1).to(dtype) for states in (query, key, value))
    if (sharing := query.shape[1] // key.shape[1]) > 1:  # torch 2.11 has no `enable_gqa` here
        key, value = (states.repeat_interleave(sharing, dim=1) for states in (key, value))
    sizes, window = (
        (query_row.cu_seqlens, key_row.cu_seqlens, query_row.max_length, key_row.max_length),
        (-1, 0 if causal else -1),
    )
    return cast(Tensor, varlen_attn(query, key, value, *sizes, scale=scale, window_size=window))[None]
