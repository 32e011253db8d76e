"""Compares a fused kernel with its reference, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workflow_lib.core.extras import missing_extra_message
from workflow_lib.kernels.operation import KernelOp, Workload

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of the largest value: a few roundings."""


@dataclass(frozen=True)
class KernelCheckResult:
    failure_reason: str | None = None
    """Why the fused kernel cannot be used."""
    relative_error: float = 0.0

    def __str__(self) -> str:
        return self.failure_reason or f"it agrees to {self.relative_error:.1g}"


def check_fused_kernel(operation: KernelOp, workload: Workload) -> KernelCheckResult:
    try:
        arguments = operation.make_example_inputs(workload)
        exact = [each.double() if _is_float_tensor(each) else each for each in arguments]
        error = _max_relative_error(
            run_forward_backward(operation.fused, arguments), run_forward_backward(operation.reference, exact)
        )
    except ImportError as failure:
        lacks_triton = failure.name == "triton"
        return KernelCheckResult(
            missing_extra_message("Triton", "triton") if lacks_triton else f"{failure.name} cannot be imported"
        )
    except Exception as failure:  # compilers and drivers raise all kinds
        return KernelCheckResult(f"it failed ({type(failure).__name__}: {str(failure).strip()[:300]})")
    if not error <= TOLERANCES[arguments[0].dtype]:
        return KernelCheckResult(f"it differs from the reference by {error:.2g} of the largest value", error)
    return KernelCheckResult(relative_error=error)


def run_forward_backward(function: Callable[..., Tensor], arguments: Sequence[Any]) -> list[Tensor]:
    """The result, and then its gradient for each real argument."""
    given = [each.detach().requires_grad_() if _is_float_tensor(each) else each for each in arguments]
    if not (result := function(*given)).requires_grad:
        return [result]
    # Uneven, since a softmax has no gradient under a constant. Every precision holds these values exactly.
    incoming = (torch.arange(result.numel(), device=result.device) % 7 - 2).to(result.dtype).view(result.shape)
    return [result.detach(), *torch.autograd.grad(result, list(filter(_is_float_tensor, given)), incoming)]


def _max_relative_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    pairs = zip(found, exact, strict=True)
    return float(
        torch.stack([(ours - true).abs().max() / true.abs().max().clamp(min=1e-6) for ours, true in pairs]).max()
    )


def _is_float_tensor(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()
