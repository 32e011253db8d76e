"""Calls Liger's SwiGLU."""

from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`. The backward pass overwrites both with their gradients."""
    output: Tensor = LigerSiLUMulFunction.apply(gate, up)
    return output
