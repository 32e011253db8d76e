"""Calls torch's variable-length flash attention, which needs 16-bit inputs and has no dropout and no bias."""

from typing import cast

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from workflow_lib.kernels.attention.packed_row import PackedRow


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_row: PackedRow,
    k_row: PackedRow,
    causal: bool,
    scale: float | None,
    window: int | None = None,
) -> Tensor:
    """Attends within each sample of a packed row, from (1, heads, tokens, size) to (1, tokens, heads, size).

    `q_row` and `k_row` give the samples' bounds among the queries and the keys. With a sliding `window`, a query sees
    only the keys that are fewer than `window` positions away.
    """
    # Under autocast, rotary positions leave the query and the key in fp32.
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else value.dtype
    query, key, value = (states[0].transpose(0, 1).to(dtype) for states in (query, key, value))
    if (repeats := query.shape[1] // key.shape[1]) > 1:  # torch 2.11 has no `enable_gqa` here
        key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
    sizes = q_row.cu_seqlens, k_row.cu_seqlens, q_row.max_length, k_row.max_length
    reach = window - 1 if window else -1  # the kernel's bounds are inclusive, and -1 is no bound
    window_size = (reach, 0 if causal else reach)
    return cast(Tensor, varlen_attn(query, key, value, *sizes, scale=scale, window_size=window_size))[None]
