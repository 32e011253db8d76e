"""Keeps frozen linear layers in bitsandbytes' 4-bit NormalFloat (NF4), for QLoRA.

A weight is quantised in blocks of 64 values. Each block is a row of bytes that ends with the block's scale, so FSDP
shards the weight like any other parameter, and each rank quantises only its own rows.
"""

from dataclasses import replace
from typing import Any

import torch
from bitsandbytes import functional as bnb
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workflow_lib.models.weight_sources import Rows, WeightSource, get_weight_source, set_weight_source

BLOCK_SIZE = 64
"""How many consecutive values share a scale, as in bitsandbytes' `Linear4bit`."""
_CODE_BYTES, _SCALE_BYTES = BLOCK_SIZE // 2, 4


class Nf4Linear(nn.Module):
    """Stands in for a frozen `nn.Linear` or `Conv1D`. Its weight is dequantised in each forward and backward pass.

    `blocks` is a meta parameter, whose source quantises the original weight on `device`.
    """

    def __init__(self, original: nn.Linear | Conv1D, device: torch.device) -> None:
        super().__init__()
        self.original = get_weight_source(original.weight)
        """The source of the weight as it was before quantising."""
        self._device = device
        self._is_transposed = isinstance(original, Conv1D)
        matrix = self.original
        if self._is_transposed:
            matrix = replace(matrix, shape=matrix.shape[::-1], read=lambda rows: self.original.read(...).T[rows])
        self.out_features, self.in_features = matrix.shape
        shape = torch.Size([-(-matrix.shape.numel() // BLOCK_SIZE), _CODE_BYTES + _SCALE_BYTES])

        def quantize(rows: Rows) -> Tensor:
            wanted = range(shape[0])[rows if isinstance(rows, slice) else slice(None)]
            values = matrix.read_flat(wanted.start * BLOCK_SIZE, len(wanted) * BLOCK_SIZE).to(device)
            codes, state = bnb.quantize_4bit(values.view(-1, BLOCK_SIZE), blocksize=BLOCK_SIZE, quant_type="nf4")
            return torch.cat([part.view(torch.uint8).view(len(wanted), -1) for part in (codes, state.absmax)], 1).cpu()

        self._quantized = WeightSource(shape, torch.uint8, quantize, matrix.is_pretrained)
        self.blocks = nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)
        set_weight_source(self.blocks, self._quantized)
        self.bias = original.bias

    def forward(self, inputs: Tensor) -> Tensor:
        """Applies the linear layer, in autocast's dtype or else in the inputs'."""
        device = inputs.device.type
        inputs = inputs.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else inputs
        outputs: Tensor = _Nf4Matmul.apply(inputs, self.blocks, self.out_features)  # type: ignore[no-untyped-call]
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)

    @property
    def weight(self) -> Tensor:
        """The dequantised weight in fp32, in the original layer's layout. peft's DoRA reads it."""
        return self._dequantize(self.blocks)

    def dequantized_source(self) -> WeightSource:
        """Returns the source of `weight`: the original weight, with the rounding that quantising gives it."""
        return replace(
            self.original,
            dtype=torch.float32,
            read=lambda rows: self._dequantize(self._quantized.read(...).to(self._device))[rows].cpu(),
        )

    def _dequantize(self, blocks: Tensor) -> Tensor:
        weight = _dequantize(blocks, self.out_features, self.in_features, torch.float32)
        return weight.T if self._is_transposed else weight


class _Nf4Matmul(torch.autograd.Function):
    """Multiplies by a quantised weight. Only the parameter is kept for the backward pass, so FSDP can free it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, blocks: Tensor, out_features: int) -> Tensor:
        """Returns `inputs` times the transposed weight."""
        ctx.save_for_backward(blocks)
        ctx.shape = out_features, inputs.shape[-1]
        return inputs @ _dequantize(blocks, out_features, inputs.shape[-1], inputs.dtype).T

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        """Returns the gradient of the inputs."""
        return grad_output @ _dequantize(ctx.saved_tensors[0], *ctx.shape, grad_output.dtype), None, None  # type: ignore[call-arg]


def _dequantize(blocks: Tensor, out_features: int, in_features: int, dtype: torch.dtype) -> Tensor:
    codes, scales = blocks[:, :_CODE_BYTES].reshape(-1, 1), blocks[:, _CODE_BYTES:].flatten().view(torch.float32)
    shape = torch.Size([len(blocks), BLOCK_SIZE])
    state = bnb.QuantState(scales, shape, blocksize=BLOCK_SIZE, quant_type="nf4", dtype=dtype)
    values: Tensor = bnb.dequantize_4bit(codes, state)
    return values.flatten()[: out_features * in_features].view(out_features, in_features)
