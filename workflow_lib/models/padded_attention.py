"""Builds the attention masks of padded micro-batches in training, without reading from the GPU.

transformers tests whether a padding mask is all ones, to leave it out. That test makes the host wait in every pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AttentionMaskInterface
from transformers.masking_utils import sdpa_mask


@contextmanager
def masks_without_reads(dtype: torch.dtype) -> Iterator[None]:
    """Changes how the block builds masks for SDPA, for computing in `dtype` on rows that are padded at the end."""
    AttentionMaskInterface.register("sdpa", partial(_build_mask, has_flash=dtype != torch.float32))
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", sdpa_mask)


def _build_mask(*, has_flash: bool, **arguments: Any) -> Any:
    padding = arguments.get("attention_mask")
    if padding is not None:
        # Causal attention never reaches the padding, and flash attention takes no mask. A GPU keeps the mask in fp32,
        # since transformers would otherwise share key heads in a way for which torch holds all the scores.
        if (has_flash or padding.is_cpu) and arguments.get("allow_is_causal_skip"):
            arguments["attention_mask"] = None
        else:
            arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(**arguments)
