"""Computes variable-length attention over a packed row, in which each sample attends only to itself.

Queries, keys and values are (1, heads, tokens, head size), and the result is (1, tokens, heads, head size).

A packed row holds the tokens of several samples end to end, with no padding.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from workflow_lib.kernels.attention.blockwise import attend_in_blocks
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.kernels.attention.sdpa import sdpa
from workflow_lib.kernels.operation import KernelOp, Workload


def varlen_attention_reference(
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
    """Calls torch's SDPA for each padded group of samples of similar length.

    `q_row` and `k_row` give the samples' bounds among the queries and the keys. They differ only in cross-attention.
    With a sliding `window`, a query sees only the keys that are fewer than `window` positions away.
    """

    def attend(qkv: Sequence[Tensor], mask: Tensor | None, is_causal: bool = False) -> Tensor:
        return sdpa(qkv, mask, is_causal, scale, dropout)

    padded, outputs = zip(q_row.pad_groups(query), k_row.pad_groups(key), k_row.pad_groups(value), strict=True), []
    for group, qkv in zip(k_row.groups, padded, strict=True):
        mask = None if causal else group.attn_mask  # padding comes last, so causal attention never reaches it
        is_windowed = window and group.max_length > window
        outputs.append(
            attend_in_blocks(attend, qkv, mask, causal, window) if is_windowed else attend(qkv, mask, causal)
        )
    return q_row.unpad_groups(outputs)


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    """Returns a row of samples that are short enough for it to hold several, which must not attend to each other."""
    lengths = replace(work, max_length=min(work.max_length, 1024)).lengths
    row, head_size = PackedRow(lengths, work.device), work.hidden_size // work.num_heads
    query, key, value = work.randn(3, 1, sum(lengths), work.num_heads, head_size).transpose(2, 3)
    if work.causal and work.num_heads % 2 == 0:  # most decoders share each key head among several query heads
        key, value = key[:, ::2], value[:, ::2]
    window = max(lengths) // 4 + 1 if work.has_sliding_window else None
    return query, key, value, row, row, work.causal, None, window


varlen_attention = KernelOp(
    "varlen_attention", varlen_attention_reference, f"{__name__}.fused:varlen_attention", _example_inputs
)
"""The operation to call, as `varlen_attention_reference` is called. It runs flash attention once that is enabled."""
