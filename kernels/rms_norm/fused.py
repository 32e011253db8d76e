"""Calls Liger's RMSNorm."""

import torch
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from torch import Tensor


def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float, casts_last: bool) -> Tensor:
    """Returns what `rms_norm_reference` does, to rounding and in the same dtype."""
    if not casts_last:  # Liger returns the states' dtype, where Llama's product with an fp32 weight is in fp32
        states = states.to(torch.promote_types(states.dtype, weight.dtype))
    # By default Liger overwrites the incoming gradient, which the residual connection after a norm still needs.
    casting_mode, in_place = "gemma" if casts_last else "llama", False
    output: Tensor = LigerRMSNormFunction.apply(states, weight, eps, offset, casting_mode, in_place, None)
    return output
