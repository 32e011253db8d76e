"""Wraps attention on length groups as a custom operator, which torch.compile calls without looking inside.

The groups of a packed row have other shapes in every step. Hidden in an operator, they cause neither a new graph nor a
break in the layer's graph. The backward pass computes the attention again, with the same dropout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from workflow_lib.core.devices import seed_generators
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.models.grouped_attention import AttentionOptions, attend_by_group


def attend_opaquely(query: Tensor, key: Tensor, value: Tensor, row: PackedRow, options: AttentionOptions) -> Tensor:
    """Does what `attend_by_group` does for self-attention without a position bias or sinks."""
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (states.to(torch.get_autocast_dtype(device)) for states in (query, key, value))
    seed = torch.randint(2**62, (), device="cpu") if options.dropout else None
    output: Tensor = _forward(query, key, value, row.host_cu_seqlens, seed, *options)
    return output


@torch.library.custom_op("shardline::grouped_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
    window: int | None,
    softcap: float | None,
    eager: bool,
) -> Tensor:
    row = _get_row(tuple(cu_seqlens.diff().tolist()), query.device)
    options = AttentionOptions(causal, scale, dropout, window, softcap, eager)
    with _seeded(seed, query.device):
        return attend_by_group(query, key, value, row, row, options).contiguous()


@torch.library.custom_op("shardline::grouped_attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
    window: int | None,
    softcap: float | None,
    eager: bool,
) -> list[Tensor]:
    row = _get_row(tuple(cu_seqlens.diff().tolist()), query.device)
    options = AttentionOptions(causal, scale, dropout, window, softcap, eager)
    with _seeded(seed, query.device), torch.inference_mode(False):  # unlike `enable_grad`, it works in an operator
        query, key, value = (states.detach().requires_grad_() for states in (query, key, value))
        output = attend_by_group(query, key, value, row, row, options)
        grads = torch.autograd.grad(output, (query, key, value), grad_output)
    return [grad.transpose(1, 2).contiguous().transpose(1, 2) for grad in grads]


@_forward.register_fake
def _forward_shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


@_backward.register_fake
def _backward_shapes(grad_output: Tensor, *inputs: Any) -> list[Tensor]:
    return [states.new_empty(states.transpose(1, 2).shape).transpose(1, 2) for states in inputs[:3]]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _compute_grads(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad_output, *ctx.saved_tensors, *ctx.options), *[None] * (2 + len(ctx.options))


_forward.register_autograd(_compute_grads, setup_context=_save_inputs)

_get_row = lru_cache(1)(PackedRow)  # every layer asks for the same row


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None:
            seed_generators(int(seed), device)
        yield
