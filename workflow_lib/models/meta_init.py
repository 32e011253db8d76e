"""Prepares a meta-initialised model for its weights, so that a rank allocates only the part that it will hold."""

from collections.abc import Collection

import torch
from torch import nn


def untie(model: nn.Module, distinct: Collection[str]) -> None:
    """Gives each of these names a parameter of its own.

    A config may call weights tied that its files hold apart, as Flan-T5's does. Only loading them shows that.
    """
    own = dict(model.named_parameters())
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if name in distinct and name not in own:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, nn.Parameter(weight.clone(), weight.requires_grad))


def allocate(model: nn.Module, device: torch.device | str, dtype: torch.dtype = torch.float32) -> None:
    """Gives the parameters memory, still unwritten, and keeps tied ones tied."""
    fresh: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in fresh:
                fresh[weight] = nn.Parameter(torch.empty_like(weight, device=device, dtype=dtype), weight.requires_grad)
            setattr(module, name, fresh[weight])
