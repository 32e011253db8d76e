"""Calls torch's scaled dot-product attention (SDPA) so that a GPU takes a kernel that suits inputs of varying shape."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def disable_cudnn_attention() -> None:
    """Keeps SDPA in this process from cuDNN, which torch prefers on an H100, and which plans anew for every shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def sdpa(
    qkv: Sequence[Tensor], mask: Tensor | None, causal: bool = False, scale: float | None = None, dropout: float = 0.0
) -> Tensor:
    """Attends from (samples, heads, length, head size). Several query heads may share a key head."""
    query, key, value = qkv
    # On a GPU, only flash attention shares key heads. In fp32 or with a mask, torch would hold all the scores instead.
    if (repeats := query.shape[1] // key.shape[1]) > 1 and not query.is_cpu:
        key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
    is_gqa = query.shape[1] > key.shape[1]
    return scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=is_gqa)
