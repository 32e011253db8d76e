"""Gives starting values to the weights that a model's files lack: a new head, added tokens, or the whole model."""

import re
from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workflow_lib.core.digests import derive_seed
from workflow_lib.models.weight_sources import Rows, WeightSource, allocate, replace_parameters, set_weight_source


def initialize_parameters(model: PreTrainedModel, params: Collection[nn.Parameter]) -> None:
    """Allocates some of a meta model's parameters on the CPU, and initialises them as `from_pretrained` does."""
    replace_parameters(model, lambda param: torch.zeros_like(param, device="cpu") if param in params else param)
    for param in model.parameters():
        param._is_hf_initialized = param.is_meta  # type: ignore[attr-defined]
    for module in model.modules():
        module._is_hf_initialized = False  # type: ignore[assignment]
    model.initialize_weights()


def initialize_lazily(model: PreTrainedModel) -> None:
    """Gives a meta model random weights that are drawn only when they are read, one layer at a time."""
    template, seed = deepcopy(model), int(torch.randint(2**62, ()))
    layer_of = {name: re.sub(r"(\.\d+)\..*", r"\1", name) for name, _ in model.named_parameters()}

    @lru_cache(1)
    def draw(layer: str) -> dict[str, Tensor]:
        names = [name for name in layer_of if layer_of[name] == layer]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, layer))
            initialize_parameters(template, set(map(template.get_parameter, names)))
        values = {name: template.get_parameter(name).detach() for name in names}
        allocate(template, "meta")
        return values

    def read(name: str, rows: Rows) -> Tensor:
        return draw(layer_of[name])[name][rows]

    for name, param in model.named_parameters():
        set_weight_source(param, WeightSource(param.shape, param.dtype, partial(read, name), is_pretrained=False))


def extend_vocabulary(source: WeightSource, shape: torch.Size) -> WeightSource:
    """Returns an embedding matrix or a bias, grown to `shape`. Each added token gets the mean of the existing ones."""
    if source.shape[0] == shape[0]:  # BART's bias is a single row
        return replace(source, shape=shape, read=lambda _: source.read_flat(0, shape.numel()).view(shape))

    def read(rows: Rows) -> Tensor:
        wanted = range(shape[0])[rows if isinstance(rows, slice) else slice(None)]
        existing = source.read(slice(wanted.start, wanted.stop))
        if len(existing) == len(wanted):
            return existing
        mean = (
            torch.stack([source.read(chunk).float().sum(0) for chunk in source.row_chunks()]).sum(0) / source.shape[0]
        )
        return torch.cat([existing, mean.to(source.dtype).expand(len(wanted) - len(existing), *shape[1:])])

    return replace(source, shape=shape, read=read)


def reset_head(model: PreTrainedModel) -> None:
    """Initialises the linear layers outside the backbone afresh, as transformers does for a new head."""
    head = (module for child in model.children() if child is not model.base_model for module in child.modules())
    for module in head:
        if isinstance(module, nn.Linear):
            std = getattr(model.config, "initializer_range", 0.02)
            module.weight = nn.Parameter(torch.empty(module.weight.shape).normal_(std=std))
            if module.bias is not None:
                module.bias = nn.Parameter(torch.zeros(module.bias.shape))
