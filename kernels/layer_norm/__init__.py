"""Layer norm over the last dimension, with a gain and a bias."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from workflow_lib.kernels.operation import Operation, Workload


def reference(states: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return functional.layer_norm(states, gain.shape, gain, bias, epsilon)


def _example(work: Workload) -> tuple[Any, ...]:
    gain, bias = work.noise(2, work.width)
    return work.noise(work.tokens, work.width), gain, bias, 1e-5


layer_norm = Operation("layer_norm", reference, f"{__name__}.fused:layer_norm", _example)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps)


def route_layer_norms(model: nn.Module) -> None:
    """Through the operation, in place, so that each parameter keeps its name."""
    for module in model.modules():
        if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1 and module.bias is not None:
            module.__class__ = LayerNorm
