"""Attention over a packed row. States are (1, heads, tokens, size), and the result is (1, tokens, heads, size)."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.kernels.operation import KernelOp, Workload


def varlen_attention_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_row: PackedRow,
    key_row: PackedRow,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """A call for each group of similar samples. Padding comes last, so causal attention never reaches it."""
    groups = zip(
        key_row.groups, query_row.pad_groups(query), key_row.pad_groups(key), key_row.pad_groups(value), strict=True
    )
    options: dict[str, Any] = {"is_causal": causal, "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    return query_row.unpad_groups(
        [
            functional.scaled_dot_product_attention(
                queries, keys, values, None if causal else group.attn_mask, **options
            )
            for group, queries, keys, values in groups
        ]
    )


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    """Short enough that the row has several samples, which must not see each other."""
    row = PackedRow(lengths := replace(work, max_length=min(work.max_length, 1024)).lengths, work.device)
    query, key, value = work.randn(3, 1, sum(lengths), work.num_heads, work.hidden_size // work.num_heads).transpose(
        2, 3
    )
    return query, key, value, row, row, work.causal, None


varlen_attention = KernelOp(
    "varlen_attention", varlen_attention_reference, f"{__name__}.fused:varlen_attention", _example_inputs
)
