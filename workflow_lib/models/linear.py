"""Linear layers for AMD's CPUs, where torch's fp32 products (Intel's MKL) run at half the rate of its oneDNN's."""

from typing import Any

import torch
from torch import Tensor, nn

WORTHWHILE = 1 << 24
"""Multiplications in a product. Below this, setting oneDNN up for the shape costs more than it saves."""


def onednn_is_faster() -> bool:
    """By the maker, and not by a timing, so that a resumed run rounds as it did before."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.numel() * self.out_features < WORTHWHILE:
            return super().forward(input)
        rows: Tensor = _Linear.apply(input.reshape(-1, self.in_features), self.weight, self.bias)  # type: ignore[no-untyped-call]
        return rows.view(*input.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (for_rows, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        return (
            _product(incoming, weight.T) if for_rows else None,
            _product(incoming.T, rows.T) if for_weight else None,
            incoming.sum(0) if for_bias else None,
        )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`, by the operator that `torch.compile` would use."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return result
