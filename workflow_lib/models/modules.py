"""Finds a model's modules by pattern or by role, and freezes or recomputes them."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.module_patterns import compile_module_pattern
from workflow_lib.models.towers import TOWERS_MODULE_NAME


def select_modules(net: nn.Module, patterns: Iterable[str], config_key: str) -> dict[str, nn.Module]:
    """In the model's order. Each pattern must match something, or a typing error would pass for a setting."""
    modules, chosen = dict(net.named_modules()), set[str]()
    for pattern in patterns:
        if not (found := list(filter(compile_module_pattern(pattern).fullmatch, modules))):
            shapes = dict.fromkeys(re.sub(r"\b\d+\b", "{*}", name) for name in modules if 0 < len(name.split(".")) <= 4)
            known = ", ".join(filter(None, shapes))
            raise ShardlineError(
                f"{config_key}: '{pattern}' matches no module. It must cover a whole name, such as: {known}."
            )
        chosen.update(found)
    return {name: module for name, module in modules.items() if name in chosen}


def get_language_modules(net: nn.Module) -> dict[str, nn.Module]:
    """All but the towers for images, series and graphs."""
    return {name: module for name, module in net.named_modules() if name.partition(".")[0] != TOWERS_MODULE_NAME}


def get_backbone_parameters(net: Any) -> set[nn.Parameter]:
    """Those of the transformers backbone, and of a vision model beside it."""
    towers: Any = getattr(net, TOWERS_MODULE_NAME, nn.ModuleDict())
    vision = towers["image"].encoder.parameters() if "image" in towers else ()
    return set(net.base_model.parameters()) - set(towers.parameters()) | set(vision)


def find_layer_list(net: nn.Module) -> tuple[str, nn.ModuleList]:
    """The model's list of layers, with its name: the list that holds most parameters."""
    stacks = [(name, module) for name, module in get_language_modules(net).items() if isinstance(module, nn.ModuleList)]
    if not stacks:
        raise ShardlineError(
            f"parallel.engine: {type(net).__name__} has no list of layers to split. Use `engine: ddp`."
        )
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack[1].parameters()))


def freeze_modules(net: nn.Module, patterns: Iterable[str]) -> None:
    for module in select_modules(net, patterns, "training.freeze").values():
        module.requires_grad_(False)
    if not any(weight.requires_grad for weight in net.parameters()):
        raise ShardlineError("training.freeze leaves nothing to train. Narrow its patterns.")


def apply_activation_checkpointing(net: nn.Module, patterns: Iterable[str]) -> None:
    """In place: a wrapper module would change the names that checkpoints are keyed by."""
    chosen = select_callable_modules(net, patterns, "parallel.recompute")
    for name, module in chosen.items():
        if not any(name.startswith(f"{outer}.") for outer in chosen):
            module.forward = partial(_checkpointed_forward, module.forward)


def select_fsdp_units(net: nn.Module, patterns: Iterable[str] | None) -> list[nn.Module]:
    """By default the layers. Children come before their parents, as FSDP requires."""
    if patterns is None:
        return list(find_layer_list(net)[1])
    return list(reversed(select_callable_modules(net, patterns, "parallel.wrap").values()))


def select_callable_modules(net: nn.Module, patterns: Iterable[str], config_key: str) -> dict[str, nn.Module]:
    chosen = select_modules(net, patterns, config_key)
    for name, module in chosen.items():
        if isinstance(module, nn.ModuleList):
            raise ShardlineError(f"{config_key}: '{name}' is a list, which never runs. Use '{name}.{{*}}'.")
    return chosen


def _checkpointed_forward(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """All by position: torch restores a GPU's random state only where it finds a tensor among those."""

    def run(*values: Any) -> Any:
        return forward(*values[: len(arguments)], **dict(zip(keywords, values[len(arguments) :], strict=True)))

    return checkpoint(run, *arguments, *keywords.values(), use_reentrant=False)
