"""Calls Liger's layer norm."""

import torch
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from torch import Tensor


def layer_norm(states: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Applies layer norm over the last dimension. Under autocast the result is in fp32, as torch's is."""
    states = states.float() if torch.is_autocast_enabled("cuda") else states
    output: Tensor = LigerLayerNormFunction.apply(states, weight, bias, eps)
    return output
