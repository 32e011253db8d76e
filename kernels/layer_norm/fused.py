"""A program for each row. The gain's and the bias's gradients are summed in a fixed order, without atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCK_SIZE = 2048
TILE_ROWS, TILE_COLUMNS = 32, 128
MAX_STRIPES = 128


@triton.jit
def _load_fp32(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def forward_kernel(
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    eps: float,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    states += row * width
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        sums += _load_fp32(states + columns, columns < width)
    mean = tl.sum(sums) / width
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        centred = tl.where(columns < width, _load_fp32(states + columns, columns < width) - mean, 0.0)
        squares += centred * centred
    scale = 1 / tl.sqrt(tl.sum(squares) / width + eps)
    tl.store(means + row, mean)
    tl.store(rstds + row, scale)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        unit = (_load_fp32(states + columns, inside) - mean) * scale
        result = unit * _load_fp32(weight + columns, inside) + _load_fp32(bias + columns, inside)
        tl.store(output + row * width + columns, result, mask=inside)


@triton.jit
def input_backward_kernel(
    states: tl.tensor,
    weight: tl.tensor,
    grad_output: tl.tensor,
    grad_input: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first, mean, scale = row * width, tl.load(means + row), tl.load(rstds + row)
    slopes, products = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        slope = _load_fp32(grad_output + first + columns, inside) * _load_fp32(weight + columns, inside)
        slopes += slope
        products += slope * (_load_fp32(states + first + columns, inside) - mean) * scale
    mean_slope, mean_product = tl.sum(slopes) / width, tl.sum(products) / width
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        slope = _load_fp32(grad_output + first + columns, inside) * _load_fp32(weight + columns, inside)
        unit = (_load_fp32(states + first + columns, inside) - mean) * scale
        tl.store(grad_input + first + columns, (slope - mean_slope - unit * mean_product) * scale, mask=inside)


@triton.jit
def parameters_backward_kernel(
    states: tl.tensor,
    grad_output: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    num_rows: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One stripe's share of the sums, for some columns."""
    stripe, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gains, biases = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(stripe * ROWS, num_rows, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        places, inside = rows * width + columns[None, :], (rows < num_rows) & (columns < width)[None, :]
        centred = _load_fp32(states + places, inside) - _load_fp32(means + rows, rows < num_rows)
        slope = _load_fp32(grad_output + places, inside)
        gains += slope * centred * _load_fp32(rstds + rows, rows < num_rows)
        biases += slope
    tl.store(grad_weight + stripe * width + columns, tl.sum(gains, 0), mask=columns < width)
    tl.store(grad_bias + stripe * width + columns, tl.sum(biases, 0), mask=columns < width)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        height, width = states.shape
        # As torch's own gives under autocast.
        normed = torch.empty_like(states, dtype=torch.float32 if torch.is_autocast_enabled("cuda") else states.dtype)
        means, scales = states.new_empty(2, height, dtype=torch.float32)
        context.block = min(triton.next_power_of_2(width), MAX_BLOCK_SIZE)
        forward_kernel[(height,)](states, gain, bias, normed, means, scales, epsilon, width, context.block)
        context.save_for_backward(states, gain, means, scales)
        return normed

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        states, gain, means, scales = context.saved_tensors
        (height, width), incoming, outgoing = states.shape, incoming.contiguous(), torch.empty_like(states)
        input_backward_kernel[(height,)](states, gain, incoming, outgoing, means, scales, width, context.block)
        stripes = min(triton.cdiv(height, TILE_ROWS), MAX_STRIPES)
        shares = states.new_empty(2, stripes, width, dtype=torch.float32)
        parameters_backward_kernel[(stripes, triton.cdiv(width, TILE_COLUMNS))](
            states, incoming, means, scales, *shares, height, width, TILE_ROWS, TILE_COLUMNS
        )
        return outgoing, *shares.sum(1).to(gain.dtype), None


def layer_norm(states: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    rows = states.reshape(-1, len(weight)).contiguous()
    normed: Tensor = _LayerNorm.apply(rows, weight.contiguous(), bias.contiguous(), eps)  # type: ignore[no-untyped-call]
    return normed.view(states.shape)
