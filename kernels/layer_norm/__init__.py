"""Layer norm over the last dimension, with a gain and a bias."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from workflow_lib.kernels.operation import KernelOp, Workload


def layer_norm_reference(states: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(states, weight.shape, weight, bias, eps)


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    gain, bias = work.randn(2, work.hidden_size)
    return work.randn(work.num_tokens, work.hidden_size), gain, bias, 1e-5


layer_norm = KernelOp("layer_norm", layer_norm_reference, f"{__name__}.fused:layer_norm", _example_inputs)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps)


def patch_layer_norms(model: nn.Module) -> None:
    """Through the operation, in place, so that each parameter keeps its name."""
    for module in model.modules():
        if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1 and module.bias is not None:
            module.__class__ = LayerNorm
