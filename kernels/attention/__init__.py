"""Attention over a packed row. States are (1, heads, tokens, size), and the result is (1, tokens, heads, size)."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from workflow_lib.kernels.attention.row import PackedRow
from workflow_lib.kernels.operation import Operation, Workload


def reference(
    query: Tensor, key: Tensor, value: Tensor, asking: PackedRow, asked: PackedRow, causal: bool, scale: float | None
) -> Tensor:
    """A call for each group of similar samples. Padding comes last, so causal attention never reaches it."""
    groups = zip(asked.groups, asking.spread(query), asked.spread(key), asked.spread(value), strict=True)
    options: dict[str, Any] = {"is_causal": causal, "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    return asking.join(
        [
            functional.scaled_dot_product_attention(queries, keys, values, None if causal else group.is_real, **options)
            for group, queries, keys, values in groups
        ]
    )


def _example(work: Workload) -> tuple[Any, ...]:
    """Short enough that the row has several samples, which must not see each other."""
    row = PackedRow(lengths := replace(work, longest=min(work.longest, 1024)).lengths, work.device)
    query, key, value = work.noise(3, 1, sum(lengths), work.heads, work.width // work.heads).transpose(2, 3)
    return query, key, value, row, row, work.causal, None


varlen_attention = Operation("varlen_attention", reference, f"{__name__}.fused:varlen_attention", _example)
