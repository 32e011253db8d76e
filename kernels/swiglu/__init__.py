"""Computes SwiGLU, the activation between the projections of Llama's MLP."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from workflow_lib.kernels.operation import KernelOp, Workload


def swiglu_reference(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, for two tensors of one shape and dtype."""
    return functional.silu(gate) * up


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    return tuple(work.randn(2, work.num_tokens, work.hidden_size))


swiglu = KernelOp("swiglu", swiglu_reference, f"{__name__}.fused:swiglu", _example_inputs)
"""The operation to call as `swiglu_reference` is called. It runs Liger's kernel once that is enabled.

That kernel's backward pass overwrites both arguments, so nothing else may keep them.
"""
