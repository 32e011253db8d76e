"""Implements layer norm in Triton. The parameters' gradients are summed in a fixed order, without atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCK_SIZE = 2048
"""The most columns of a row that a program loads at once."""
TILE_ROWS, TILE_COLUMNS = 32, 128
"""The size of the tile that `parameters_backward_kernel` loads at once."""
MAX_STRIPES = 128
"""The most sets of rows (stripes) for which the parameters' gradients are summed in parallel."""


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
    """Normalises one row, and stores its mean and its reciprocal standard deviation for the backward pass."""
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
    rstd = 1 / tl.sqrt(tl.sum(squares) / width + eps)
    tl.store(means + row, mean)
    tl.store(rstds + row, rstd)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        normed = (_load_fp32(states + columns, inside) - mean) * rstd
        result = normed * _load_fp32(weight + columns, inside) + _load_fp32(bias + columns, inside)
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
    """Stores the gradient of one row of the input."""
    row = tl.program_id(0).to(tl.int64)
    first, mean, rstd = row * width, tl.load(means + row), tl.load(rstds + row)
    grads, products = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        grad = _load_fp32(grad_output + first + columns, inside) * _load_fp32(weight + columns, inside)
        grads += grad
        products += grad * (_load_fp32(states + first + columns, inside) - mean) * rstd
    mean_grad, mean_product = tl.sum(grads) / width, tl.sum(products) / width
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        grad = _load_fp32(grad_output + first + columns, inside) * _load_fp32(weight + columns, inside)
        normed = (_load_fp32(states + first + columns, inside) - mean) * rstd
        tl.store(grad_input + first + columns, (grad - mean_grad - normed * mean_product) * rstd, mask=inside)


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
    """Stores one stripe's partial sums of the weight's and the bias's gradients, for one tile of columns."""
    stripe, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    weight_sums, bias_sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(stripe * ROWS, num_rows, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        offsets, inside = rows * width + columns[None, :], (rows < num_rows) & (columns < width)[None, :]
        centred = _load_fp32(states + offsets, inside) - _load_fp32(means + rows, rows < num_rows)
        grad = _load_fp32(grad_output + offsets, inside)
        weight_sums += grad * centred * _load_fp32(rstds + rows, rows < num_rows)
        bias_sums += grad
    tl.store(grad_weight + stripe * width + columns, tl.sum(weight_sums, 0), mask=columns < width)
    tl.store(grad_bias + stripe * width + columns, tl.sum(bias_sums, 0), mask=columns < width)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Normalizes each row of `states`, and applies the weight and bias. Under autocast the result is fp32."""
        num_rows, width = states.shape
        # Under autocast, torch's layer norm returns fp32 too.
        output = torch.empty_like(states, dtype=torch.float32 if torch.is_autocast_enabled("cuda") else states.dtype)
        means, rstds = states.new_empty(2, num_rows, dtype=torch.float32)
        ctx.block = min(triton.next_power_of_2(width), MAX_BLOCK_SIZE)
        forward_kernel[(num_rows,)](states, weight, bias, output, means, rstds, eps, width, ctx.block)
        ctx.save_for_backward(states, weight, means, rstds)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradients of the states, the weight and the bias."""
        states, weight, means, rstds = ctx.saved_tensors
        (num_rows, width), grad_output, grad_input = states.shape, grad_output.contiguous(), torch.empty_like(states)
        input_backward_kernel[(num_rows,)](states, weight, grad_output, grad_input, means, rstds, width, ctx.block)
        stripes = min(triton.cdiv(num_rows, TILE_ROWS), MAX_STRIPES)
        partial_sums = states.new_empty(2, stripes, width, dtype=torch.float32)
        launch = parameters_backward_kernel[(stripes, triton.cdiv(width, TILE_COLUMNS))]
        launch(states, grad_output, means, rstds, *partial_sums, num_rows, width, TILE_ROWS, TILE_COLUMNS)
        return grad_input, *partial_sums.sum(1).to(weight.dtype), None


def layer_norm(states: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Applies layer norm over the last dimension. It is differentiable."""
    rows = states.reshape(-1, len(weight)).contiguous()
    output: Tensor = _LayerNorm.apply(rows, weight.contiguous(), bias.contiguous(), eps)  # type: ignore[no-untyped-call]
    return output.view(states.shape)
