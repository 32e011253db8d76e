"""Computes RMSNorm over the last dimension, in each of the forms that Llama, OLMo 2 and Gemma give it."""

from typing import Any

import torch
from torch import Tensor

from workflow_lib.kernels.operation import KernelOp, Workload


def rms_norm_reference(states: Tensor, weight: Tensor, eps: float, offset: float, casts_last: bool) -> Tensor:
    """Normalizes the states in at least fp32, and multiplies them by `offset + weight`. Gemma's offset is 1.

    Llama casts back to the states' dtype before that product. With `casts_last` it comes after, as in OLMo 2 and Gemma.
    """
    wide = states.to(torch.promote_types(states.dtype, torch.float32))
    normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    if casts_last:
        return (normed * (weight.to(wide.dtype) + offset)).to(states.dtype)
    return normed.to(states.dtype) * (weight + offset)


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    states, weight = work.randn(work.num_tokens, work.hidden_size), work.randn(work.hidden_size)
    return states, weight, 1e-5, work.norm_offset, work.norm_casts_last


rms_norm = KernelOp("rms_norm", rms_norm_reference, f"{__name__}.fused:rms_norm", _example_inputs)
"""The operation to call as `rms_norm_reference` is called. It runs Liger's kernel once that is enabled."""
