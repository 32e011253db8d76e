"""Quantises a model's linear layers to int8, for inference on a CPU.

torch's own `quantize_dynamic` gives all tokens of a batch one scale, which a few tokens with large activations then
set for the rest. torchao has a scale for each token, but its product is slower than fp32 on a CPU with only AVX2.
"""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MAX_WEIGHT = 63
"""Weights get seven bits. With eight, the kernel's sums of two products overflow on a CPU that lacks VNNI."""
_PROJECTION_NAMES = (("query", "key", "value"), ("q_proj", "k_proj", "v_proj"), ("q_lin", "k_lin", "v_lin"))
_quantize_and_multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32


class Int8Linear(nn.Module):
    """Computes a linear layer in int8, with a scale for each output's weights and for each token's input."""

    weight = None
    """T5 reads this, and would cast the input to the dtype of a tensor."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        scales, zeros = weight.abs().amax(1).clamp(min=1e-12) / MAX_WEIGHT, torch.zeros(len(weight))
        with warnings.catch_warnings(action="ignore"):  # that quantised tensors are deprecated
            quantized = torch.quantize_per_channel(weight.contiguous(), scales, zeros.long(), 0, torch.qint8)
        self._packed, self._bias = torch.ops.quantized.linear_prepack(quantized, None), zeros if bias is None else bias

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns the outputs in fp32. Those of one token do not depend on the other tokens."""
        scales = torch.maximum(inputs.amax(-1, keepdim=True), -inputs.amin(-1, keepdim=True)).clamp(min=1e-12)
        outputs = _quantize_and_multiply(inputs * scales.reciprocal(), 1 / 127, 128, self._packed)
        return torch.addcmul(self._bias, outputs, scales, out=outputs)


class _FusedProjections(nn.Module):
    """Computes an attention layer's query, key and value in one product, so that their input is rounded only once."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        super().__init__()
        biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        self._linear = Int8Linear(torch.cat([layer.weight for layer in layers]), torch.cat(tuple(biases)))
        self._sizes, self._thread = [layer.out_features for layer in layers], threading.local()

    def forward(self, inputs: Tensor, index: int) -> Tensor:
        """Returns one projection. The others are kept for the thread's next calls with the same tensor."""
        state = self._thread
        if getattr(state, "inputs", None) is not inputs or index not in state.outputs:
            state.inputs, state.outputs = inputs, dict(enumerate(self._linear(inputs).split(self._sizes, -1)))
        output: Tensor = state.outputs.pop(index)
        state.inputs = inputs if state.outputs else None
        return output


class _Projection(nn.Module):
    """Takes the place of one of the layers in a `_FusedProjections`."""

    def __init__(self, fused: _FusedProjections, index: int) -> None:
        super().__init__()
        self._fused, self._index = fused, index

    def forward(self, inputs: Tensor) -> Any:
        return self._fused(inputs, self._index)


@torch.no_grad()
def quantize_linear_layers(model: nn.Module) -> None:
    """Replaces each linear layer of a frozen fp32 model, in place."""
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear | Conv1D)]:
        for names in _PROJECTION_NAMES:
            layers: list[Any] = [getattr(parent, name, None) for name in names]
            if all(isinstance(layer, nn.Linear) and layer.in_features == layers[0].in_features for layer in layers):
                fused = _FusedProjections(layers)
                for index, name in enumerate(names):
                    parent.add_module(name, _Projection(fused, index))
        for name, module in list(parent.named_children()):
            if isinstance(module, nn.Linear | Conv1D):  # GPT-2's `Conv1D` is a transposed linear layer
                weight = module.weight.T if isinstance(module, Conv1D) else module.weight
                parent.add_module(name, Int8Linear(weight, module.bias))
