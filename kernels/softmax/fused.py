"""Fuses the scale, the mask and the softmax with `torch.compile`. Liger's softmax takes no scale and no mask."""

import torch
from torch import Tensor

from workflow_lib.kernels.softmax import scaled_softmax_reference

MAX_GRAPHS = 64
"""The most graphs to compile. torch needs one for each kind of mask, gradient mode and set of dimensions of size 1."""

_compiled = torch.compile(scaled_softmax_reference, fullgraph=True, dynamic=True)


def scaled_softmax(scores: Tensor, scale: float, attn_mask: Tensor | None, causal: bool) -> Tensor:
    """Returns what `scaled_softmax_reference` does. Inside a compiled layer, it is fused as a part of that layer."""
    if torch.compiler.is_compiling():
        return scaled_softmax_reference(scores, scale, attn_mask, causal)
    with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
        return _compiled(scores, scale, attn_mask, causal)
