"""Megatron's scaled masked softmax and causal softmax, for any length and shape."""

from typing import Any

import torch
from torch import Tensor

from workflow_lib.kernels.operation import Operation, Workload

HIDDEN = -1e30
"""Finite, so that a row with nothing visible is uniform, as in Megatron, and not undefined."""


def reference(scores: Tensor, scale: float, visible: Tensor | None, causal: bool) -> Tensor:
    """Over the keys of (batch, heads, queries, keys), in fp32 or better. `visible` broadcasts to that shape.

    Where `causal`, the last query sees the last key.
    """
    if causal:
        queries, keys = scores.shape[-2:]
        earlier = torch.ones(queries, keys, dtype=torch.bool, device=scores.device).tril(keys - queries)
        visible = earlier if visible is None else visible & earlier
    bias = torch.zeros(1, device=scores.device) if visible is None else torch.where(visible, 0.0, HIDDEN)
    return bias.add(scores, alpha=scale).softmax(-1).to(scores.dtype)


def _example(work: Workload) -> tuple[Any, ...]:
    length = min(work.longest, 1024)  # its float64 copies must fit beside the model
    samples = max(1, work.tokens // length)
    visible = None if work.causal else work.noise(samples, 1, 1, length) > -1
    return work.noise(samples, work.heads, length, length), 0.5, visible, work.causal


scaled_softmax = Operation("softmax", reference, f"{__name__}.fused:scaled_softmax", _example)
