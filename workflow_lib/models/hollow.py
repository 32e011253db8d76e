"""Models without weights, so that a rank allocates only the part that it will hold."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters go to the meta device. Buffers stay real: positions and rotary tables are in no checkpoint."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]  # hooks may return a value
        yield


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
