"""Compares a fused kernel with its reference, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workflow_lib.core.extras import not_installed
from workflow_lib.kernels.operation import Operation, Workload

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of the largest value: a few roundings."""


@dataclass(frozen=True)
class Trial:
    obstacle: str | None = None
    """Why the fused kernel cannot be used."""
    error: float = 0.0

    def __str__(self) -> str:
        return self.obstacle or f"it agrees to {self.error:.1g}"


def try_fused(operation: Operation, workload: Workload) -> Trial:
    try:
        arguments = operation.example(workload)
        exact = [each.double() if _is_real(each) else each for each in arguments]
        error = _difference(outcome(operation.fused, arguments), outcome(operation.reference, exact))
    except ImportError as failure:
        lacks_triton = failure.name == "triton"
        return Trial(not_installed("Triton", "triton") if lacks_triton else f"{failure.name} cannot be imported")
    except Exception as failure:  # compilers and drivers raise all kinds
        return Trial(f"it failed ({type(failure).__name__}: {str(failure).strip()[:300]})")
    if not error <= TOLERANCES[arguments[0].dtype]:
        return Trial(f"it differs from the reference by {error:.2g} of the largest value", error)
    return Trial(error=error)


def outcome(function: Callable[..., Tensor], arguments: Sequence[Any]) -> list[Tensor]:
    """The result, and then its gradient for each real argument."""
    given = [each.detach().requires_grad_() if _is_real(each) else each for each in arguments]
    if not (result := function(*given)).requires_grad:
        return [result]
    # Uneven, since a softmax has no gradient under a constant. Every precision holds these values exactly.
    incoming = (torch.arange(result.numel(), device=result.device) % 7 - 2).to(result.dtype).view(result.shape)
    return [result.detach(), *torch.autograd.grad(result, list(filter(_is_real, given)), incoming)]


def _difference(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    pairs = zip(found, exact, strict=True)
    return float(
        torch.stack([(ours - true).abs().max() / true.abs().max().clamp(min=1e-6) for ours, true in pairs]).max()
    )


def _is_real(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()
