"""Finds a model's modules by pattern or by role, and freezes them or applies activation checkpointing to them.

A pattern must match a module's whole dotted name. In it, `*` stands for any text and `{*}` for a layer's number.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.module_patterns import compile_module_pattern
from workflow_lib.models.towers import TOWERS_MODULE_NAME


def select_modules(model: nn.Module, patterns: Iterable[str], config_key: str) -> dict[str, nn.Module]:
    """Returns the modules whose whole name matches a pattern, by name and in the model's order.

    Raises an error that names `config_key` if a pattern matches nothing, so that a typing error is not ignored.
    """
    modules, selected = dict(model.named_modules()), set[str]()
    for pattern in patterns:
        if not (matches := list(filter(compile_module_pattern(pattern).fullmatch, modules))):
            examples = dict.fromkeys(re.sub(r"\b\d+\b", "{*}", name) for name in modules if name.count(".") < 4)
            hint = f"It must cover a whole name, such as: {', '.join(filter(None, examples))}."
            raise ShardlineError(f"{config_key}: '{pattern}' matches no module. {hint}")
        selected.update(matches)
    return {name: module for name, module in modules.items() if name in selected}


def get_unused_encoders(model: Any) -> dict[str, nn.Module]:
    """Returns the parts of a composite model that text does not pass through, such as Gemma 3's vision tower."""
    base, decoder = model.base_model, model.get_decoder()
    if not hasattr(model.config, "text_config") or decoder not in base.children():
        return {}
    unused = set(base.children()) - {decoder, model.get_output_embeddings()}
    return {name: module for name, module in model.named_modules() if module in unused and name != TOWERS_MODULE_NAME}


def get_language_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Returns all modules by name, except the towers that encode images, series and graphs, and unused encoders."""
    others = tuple(f"{name}." for name in (TOWERS_MODULE_NAME, *get_unused_encoders(model)))
    return {name: module for name, module in model.named_modules() if not f"{name}.".startswith(others)}


def get_backbone_parameters(model: Any) -> set[nn.Parameter]:
    """Returns the parameters of the transformers base model and of any vision encoder, without heads or projectors."""
    towers: Any = getattr(model, TOWERS_MODULE_NAME, nn.ModuleDict())
    vision = towers["image"].encoder.parameters() if "image" in towers else ()
    return set(model.base_model.parameters()) - set(towers.parameters()) | set(vision)


def count_layers_above(model: nn.Module) -> dict[nn.Parameter, int]:
    """Returns how many layers follow each parameter of the layers and of the embeddings, in its own stack of layers."""
    depths, longest = dict[nn.Parameter, int](), 0
    for layers in (module for module in model.modules() if isinstance(module, nn.ModuleList)):
        # Outer lists come first, so a list within a layer, such as its experts, changes nothing.
        new = {
            weight: len(layers) - 1 - n
            for n, layer in enumerate(layers)
            for weight in layer.parameters()
            if weight not in depths
        }
        depths, longest = depths | new, max(longest, len(layers) if new else 0)
    embeddings = (
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) or name.endswith("embeddings")
    )
    return {weight: longest for module in embeddings for weight in module.parameters()} | depths


def find_layer_list(
    model: nn.Module, config_key: str = "parallel.engine", fix: str = "Use `engine: ddp`"
) -> tuple[str, nn.ModuleList]:
    """Returns the name and the list of the model's layers, taken to be the `ModuleList` with the most parameters."""
    lists = [(name, child) for name, child in get_language_modules(model).items() if isinstance(child, nn.ModuleList)]
    if not lists:
        raise ShardlineError(f"{config_key}: {type(model).__name__} has no list of layers. {fix}.")
    return max(lists, key=lambda item: sum(weight.numel() for weight in item[1].parameters()))


def freeze_modules(model: nn.Module, patterns: Iterable[str]) -> None:
    """Freezes the modules that match the patterns of `training.freeze`. Raises if nothing is left to train."""
    for module in select_modules(model, patterns, "training.freeze").values():
        module.requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ShardlineError("training.freeze leaves nothing to train. Narrow its patterns.")


def apply_activation_checkpointing(model: nn.Module, patterns: Iterable[str]) -> None:
    """Makes the outermost modules that match the patterns compute their activations again in the backward pass.

    Each gets a subclass of its class, since a wrapper module would change the names that checkpoints are keyed by.
    """
    selected = select_callable_modules(model, patterns, "parallel.recompute")
    for name, module in selected.items():
        if not any(name.startswith(f"{outer}.") for outer in selected):
            original: type = type(module)
            module.__class__ = derive_class(_Recomputed, original)


def select_fsdp_units(model: nn.Module, patterns: Iterable[str] | None) -> list[nn.Module]:
    """Returns the modules that FSDP wraps, children before parents as it requires.

    If `patterns` is None, they are the model's layers. Empty `patterns` select no module.
    """
    if patterns is None:
        return list(find_layer_list(model)[1])
    return list(reversed(select_callable_modules(model, patterns, "parallel.wrap").values()))


def select_callable_modules(model: nn.Module, patterns: Iterable[str], config_key: str) -> dict[str, nn.Module]:
    """Returns what `select_modules` does, but raises if a pattern matches a `ModuleList`, which is never called."""
    selected = select_modules(model, patterns, config_key)
    for name, module in selected.items():
        if isinstance(module, nn.ModuleList):
            raise ShardlineError(f"{config_key}: '{name}' is a list, which never runs. Use '{name}.{{*}}'.")
    return selected


@cache
def derive_class(mixin: type, original: type) -> type:
    """Returns a subclass of both with the original's name, by which transformers and DeepSpeed tell modules apart.

    torch.compile shares a graph among modules of one class, but not among modules that each have a patched `forward`.
    """
    return type(original.__name__, (mixin, original), {"__module__": mixin.__module__})


class _Recomputed(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module's own `forward` under activation checkpointing.

        All arguments go by position, since torch restores a GPU's random state only if a positional argument is on it.
        """
        forward = super().forward

        def run(*values: Any) -> Any:
            return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

        return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)
