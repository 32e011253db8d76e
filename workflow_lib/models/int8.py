"""Quantises a model's linear layers to int8, for inference on a CPU.

torch's own `quantize_dynamic` gives all tokens of a batch one scale, which a few tokens with large activations then
set for the rest. torchao has a scale for each token, but its product is slower than fp32 on a CPU with only AVX2.
"""

import warnings

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MAX_WEIGHT = 63
"""Weights get seven bits. With eight, the kernel's sums of two products overflow on a CPU that lacks VNNI."""


class Int8Linear(nn.Module):
    """Computes a linear layer in int8, with a scale for each output's weights and for each token's input."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        scales, zeros = weight.abs().amax(1).clamp(min=1e-12) / MAX_WEIGHT, torch.zeros(len(weight))
        with warnings.catch_warnings(action="ignore"):  # that quantised tensors are deprecated
            quantized = torch.quantize_per_channel(weight.contiguous(), scales, zeros.long(), 0, torch.qint8)
        self._packed, self._bias = torch.ops.quantized.linear_prepack(quantized, None), zeros if bias is None else bias

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns the outputs in fp32."""
        scales = torch.maximum(inputs.amax(-1, keepdim=True), -inputs.amin(-1, keepdim=True)).clamp(min=1e-12)
        outputs = torch.ops.quantized.linear_dynamic(inputs / scales, self._packed, False)
        return torch.addcmul(self._bias, outputs, scales, out=outputs)


def quantize_linear_layers(model: nn.Module) -> None:
    """Replaces each linear layer of a frozen fp32 model, in place."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | Conv1D):  # GPT-2's `Conv1D` is a transposed linear layer
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            model.set_submodule(name, Int8Linear(weight.detach(), module.bias))
