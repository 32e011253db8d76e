"""Lets the RMSNorms and MLPs of a transformers model call a fused kernel, where they compute what that kernel does.

Each family has classes of its own, and equal names hide different maths. So a module is recognised by running its
`forward` on a small input, and must give the bits of the kernel's reference.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workflow_lib.kernels.rms_norm import rms_norm, rms_norm_reference
from workflow_lib.kernels.swiglu import swiglu, swiglu_reference
from workflow_lib.models.modules import derive_class

_RMS_NORM_FORMS = ((0.0, False), (0.0, True), (1.0, True))
"""The `offset` and `casts_last` of Llama's norm, OLMo 2's and Gemma's."""
_PROJECTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gate_proj": torch.neg,
    "up_proj": torch.fliplr,
    "down_proj": torch.asinh,
}
"""The projections of an MLP, each with the function that stands in for it while the MLP is recognised."""


class FusableRMSNorm(nn.Module):
    """Calls the fused `rms_norm` where that is enabled, and elsewhere the `forward` of the module's own class."""

    weight: Tensor
    rms_norm_arguments: tuple[float, float, bool]
    """The operation's `eps`, `offset` and `casts_last`."""

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        """Normalizes the one argument, whose name differs between families."""
        (states,) = *args, *kwargs.values()
        if rms_norm.is_fused_for(states):
            return rms_norm(states, self.weight, *self.rms_norm_arguments)
        return super().forward(states)


class FusableMLP(nn.Module):
    """Calls the fused `swiglu` where that is enabled, and elsewhere the `forward` of the module's own class.

    The projections are still called as modules, so that LoRA, tensor parallelism and sharding work on them as before.
    """

    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        """Applies the MLP to the one argument, whose name differs between families."""
        (states,) = *args, *kwargs.values()
        if swiglu.is_fused_for(states):
            return self.down_proj(swiglu(self.gate_proj(states), self.up_proj(states)))
        return super().forward(states)


def patch_fusable_modules(model: nn.Module) -> None:
    """Makes each module that a kernel can serve a `FusableRMSNorm` or a `FusableMLP`. It reads none of the weights."""
    for module in model.modules():
        original: type = type(module)
        if not original.__module__.startswith("transformers."):
            continue
        if arguments := _find_rms_norm_arguments(module):
            vars(module)["rms_norm_arguments"] = arguments
            module.__class__ = derive_class(FusableRMSNorm, original)
        elif _is_swiglu_mlp(module):
            module.__class__ = derive_class(FusableMLP, original)


def _find_rms_norm_arguments(module: nn.Module) -> tuple[float, float, bool] | None:
    """Returns the `eps`, `offset` and `casts_last` with which `rms_norm` equals the module, or None if none do."""
    eps, weight = getattr(module, "variance_epsilon", getattr(module, "eps", None)), module._parameters.get("weight")
    if not type(module).__name__.endswith("RMSNorm") or not isinstance(eps, float) or weight is None:
        return None
    if weight.ndim != 1 or list(module.state_dict(keep_vars=True)) != ["weight"]:
        return None
    states, gain = _make_states(len(weight)), _make_states(len(weight))[2]
    dtypes = (torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)
    cases = [(states.to(states_dtype), gain.to(gain_dtype)) for states_dtype, gain_dtype in dtypes]
    outputs = [_run_forward(module, each, _parameters={"weight": its_gain}) for each, its_gain in cases]
    for form in _RMS_NORM_FORMS:
        if _are_identical(outputs, [rms_norm_reference(*case, eps, *form) for case in cases]):
            return eps, *form
    return None


def _is_swiglu_mlp(module: nn.Module) -> bool:
    """Returns whether the module computes `down_proj(silu(gate_proj(x)) * up_proj(x))`, and has no other weights."""
    if {name.partition(".")[0] for name, _ in module.named_parameters()} != set(_PROJECTIONS):
        return False
    gate, up, down = _PROJECTIONS.values()
    cases = [_make_states(64).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    outputs = map(partial(_run_forward, module, _modules=module._modules | _PROJECTIONS), cases)
    return _are_identical(list(outputs), [down(swiglu_reference(gate(states), up(states))) for states in cases])


def _make_states(width: int) -> Tensor:
    """Returns rows from so small that a norm's epsilon counts, to so large that a clamp would."""
    values = torch.randn(5, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return values * torch.logspace(-4, 4, 5, device="cpu")[:, None]


def _run_forward(module: nn.Module, states: Tensor, **attributes: Any) -> Any:
    """Returns the output in training mode of a copy of the module that has `attributes`, or None if it raises."""
    stand_in = copy.copy(module)
    vars(stand_in).update(attributes, training=True)
    try:
        with torch.random.fork_rng(devices=[]):
            return type(module).forward(stand_in, states)
    except Exception:  # it needs more arguments or another shape, and so is not the kernel's operation
        return None


def _are_identical(outputs: Sequence[Any], expected: Sequence[Tensor]) -> bool:
    pairs = zip(outputs, expected, strict=True)
    return all(isinstance(ours, Tensor) and ours.dtype == true.dtype and ours.equal(true) for ours, true in pairs)
