"""Prepares a meta-initialised model for its weights, so that a rank allocates only the part that it will hold."""

from collections.abc import Collection

import torch
from torch import nn


def untie(model: nn.Module, distinct: Collection[str]) -> None:
    """Gives each tied parameter that is named in `distinct` a separate copy, in place.

    A config may say that weights are tied although the files store different ones, as Flan-T5's does. That shows only
    once the weights are loaded, so `distinct` has the parameter names of the loaded model.
    """
    unique = dict(model.named_parameters())
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if name in distinct and name not in unique:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, nn.Parameter(weight.clone(), weight.requires_grad))


def allocate(model: nn.Module, device: torch.device | str, dtype: torch.dtype = torch.float32) -> None:
    """Replaces every parameter by an uninitialised one on `device`, and keeps tied parameters tied."""
    real: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in real:
                real[weight] = nn.Parameter(torch.empty_like(weight, device=device, dtype=dtype), weight.requires_grad)
            setattr(module, name, real[weight])
