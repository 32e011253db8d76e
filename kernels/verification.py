"""Compares a fused kernel with its reference, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workflow_lib.core.extras import missing_extra_message
from workflow_lib.kernels.operation import KernelOp, Workload

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The greatest `relative_error` that passes, by the dtype of the operation's first input. Each is a few roundings."""
_EXTRAS = {"triton": ("Triton", "triton"), "liger_kernel": ("Liger", "liger")}
"""The name and the extra of each optional package, by its import name."""


@dataclass(frozen=True)
class KernelCheckResult:
    """Says whether a fused kernel agrees with its reference, and how closely."""

    failure_reason: str | None = None
    """Why the fused kernel cannot be used, or None if it can."""
    relative_error: float = 0.0
    """The greatest error in the output or a gradient, over that tensor's largest value. 0 if nothing was compared."""

    def __str__(self) -> str:
        return self.failure_reason or f"it agrees to {self.relative_error:.1g}"


def check_fused_kernel(operation: KernelOp, workload: Workload) -> KernelCheckResult:
    """Compares the fused kernel's output and gradients with the reference's in float64. Any failure is returned."""
    try:
        args = operation.make_example_inputs(workload)
        exact_args = [x.double() if _is_float_tensor(x) else x for x in args]  # first, as SwiGLU overwrites its own
        actual = run_forward_backward(operation.fused, args)
        expected = run_forward_backward(operation.reference, exact_args)
        errors = [(x - y).abs().max() / y.abs().max().clamp(min=1e-6) for x, y in zip(actual, expected, strict=True)]
        error = float(torch.stack(errors).max())
    except ImportError as failure:
        if failure.name in _EXTRAS:
            return KernelCheckResult(missing_extra_message(*_EXTRAS[failure.name]))
        return KernelCheckResult(f"{failure.name} cannot be imported")
    except Exception as failure:  # compilers and drivers raise all kinds
        return KernelCheckResult(f"it failed ({type(failure).__name__}: {str(failure).strip()[:300]})")
    if not error <= TOLERANCES[args[0].dtype]:
        return KernelCheckResult(f"it differs from the reference by {error:.2g} of the largest value", error)
    return KernelCheckResult(relative_error=error)


def run_forward_backward(function: Callable[..., Tensor], arguments: Sequence[Any]) -> list[Tensor]:
    """Returns the function's result and, if it is differentiable, the gradient of each floating-point argument."""
    inputs = [arg.detach().requires_grad_() if _is_float_tensor(arg) else arg for arg in arguments]
    if not (result := function(*inputs)).requires_grad:
        return [result]
    # Not constant, since a softmax would then have no gradient. Every dtype holds these values exactly.
    grad_output = (torch.arange(result.numel(), device=result.device) % 7 - 2).to(result.dtype).view(result.shape)
    gradients = torch.autograd.grad(result, list(filter(_is_float_tensor, inputs)), grad_output)
    return [tensor.detach() for tensor in (result, *gradients)]


def _is_float_tensor(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()
