"""Computes layer norm over the last dimension, with a weight and a bias."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from workflow_lib.kernels.operation import KernelOp, Workload


def layer_norm_reference(states: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Applies torch's layer norm."""
    return functional.layer_norm(states, weight.shape, weight, bias, eps)


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    weight, bias = work.randn(2, work.hidden_size)
    return work.randn(work.num_tokens, work.hidden_size), weight, bias, 1e-5


layer_norm = KernelOp("layer_norm", layer_norm_reference, f"{__name__}.fused:layer_norm", _example_inputs)
"""The operation to call as `layer_norm_reference` is called. It runs Liger's kernel once that is enabled."""


class LayerNorm(nn.LayerNorm):
    """An `nn.LayerNorm` that calls the `layer_norm` operation, and so uses the fused kernel once that is enabled."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalizes the last dimension, and applies this module's weight and bias."""
        return layer_norm(input, self.weight, self.bias, self.eps)


def patch_layer_norms(model: nn.Module) -> None:
    """Turns each one-dimensional `nn.LayerNorm` with a bias into a `LayerNorm`, in place, so parameters keep names."""
    for module in model.modules():
        if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1 and module.bias is not None:
            module.__class__ = LayerNorm
