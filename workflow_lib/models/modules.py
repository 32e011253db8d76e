"""Finds a model's modules by pattern or by role, and freezes or recomputes them."""

import re
from collections.abc import Iterable
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.patterns import compile_pattern


def select(net: nn.Module, patterns: Iterable[str], key: str) -> dict[str, nn.Module]:
    """In the model's order. Each pattern must match something, or a typing error would pass for a setting."""
    modules, chosen = dict(net.named_modules()), set[str]()
    for pattern in patterns:
        if not (found := list(filter(compile_pattern(pattern).fullmatch, modules))):
            shapes = dict.fromkeys(re.sub(r"\b\d+\b", "{*}", name) for name in modules if 0 < len(name.split(".")) <= 4)
            known = ", ".join(filter(None, shapes))
            raise ShardlineError(f"{key}: '{pattern}' matches no module. It must cover a whole name, such as: {known}.")
        chosen.update(found)
    return {name: module for name, module in modules.items() if name in chosen}


def layer_stack(net: nn.Module) -> tuple[str, nn.ModuleList]:
    """The model's list of layers, with its name: the list that holds most parameters."""
    stacks = [(name, module) for name, module in net.named_modules() if isinstance(module, nn.ModuleList)]
    if not stacks:
        raise ShardlineError(f"{type(net).__name__} has no list of layers to split. Use `engine: ddp`.")
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack[1].parameters()))


def freeze(net: nn.Module, patterns: Iterable[str]) -> None:
    for module in select(net, patterns, "training.freeze").values():
        module.requires_grad_(False)
    if not any(weight.requires_grad for weight in net.parameters()):
        raise ShardlineError("training.freeze leaves nothing to train. Narrow its patterns.")


def recompute(net: nn.Module, patterns: Iterable[str]) -> None:
    """In place: a wrapper module would change the names that checkpoints are keyed by."""
    chosen = select(net, patterns, "parallel.recompute")
    for name, module in chosen.items():
        if isinstance(module, nn.ModuleList):
            raise ShardlineError(f"parallel.recompute: '{name}' is a list, which never runs. Use '{name}.{{*}}'.")
        if not any(name.startswith(f"{outer}.") for outer in chosen):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
