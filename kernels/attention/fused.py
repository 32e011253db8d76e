"""Calls torch's variable-length flash attention, which needs 16-bit inputs and takes no bias."""

import torch
from torch import Tensor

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
    dropout: float = 0.0,
) -> Tensor:
    """Attends within each sample of a packed row, from (1, heads, tokens, size) to (1, tokens, heads, size).

    `q_row` and `k_row` give the samples' bounds among the queries and the keys. With a sliding `window`, a query sees
    only the keys that are fewer than `window` positions away.
    """
    # Under autocast, rotary positions leave the query and the key in fp32.
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else value.dtype
    # Not `states[0]`, whose backward pass would fill a new tensor and copy the gradient into it.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    sizes = q_row.cu_seqlens, k_row.cu_seqlens, q_row.max_length, k_row.max_length
    reach = window - 1 if window else -1  # the kernel's bounds are inclusive, and -1 is no bound
    bounds = {"window_size_left": reach, "window_size_right": 0 if causal else reach}
    # This is the operator behind `torch.nn.attention.varlen.varlen_attn`, which always passes it a dropout of 0. It
    # takes fewer key heads than query heads as they are.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, *sizes, dropout, causal, False, scale=scale, **bounds
    )[0]
    return output[None]
