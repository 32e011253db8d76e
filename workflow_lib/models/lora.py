"""Adds low-rank adapters (LoRA) to a model, through peft."""

import warnings
from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.modules import get_language_modules, select_modules
from workflow_lib.models.settings import LoraSettings
from workflow_lib.models.towers import TOWERS_MODULE_NAME


def add_lora(model: PreTrainedModel, settings: LoraSettings, *, train_head: bool, train_embeddings: bool) -> Any:
    """Adds adapters to the model in place, and returns peft's wrapper, which can merge and save them.

    All other weights are frozen, except trainable towers and, if asked for, the head and the embeddings.

    Towers are the modules that encode images, time series or graphs for the language model. The head is every weight
    outside the towers and the base model, and also the pooler. The embeddings are those of the input and the output.
    """
    targets = select_modules(model, settings.targets or ["*.{*}.*"], "training.lora.targets")
    if not settings.targets:
        targets = {name: targets[name] for name in get_language_modules(model) if name in targets}
    towers = set(getattr(model, TOWERS_MODULE_NAME, nn.ModuleDict()).parameters())
    unfrozen = [weight for weight in towers if weight.requires_grad]  # `task.frozen` decides for the towers
    linear = {name: module for name, module in targets.items() if isinstance(module, nn.Linear | Conv1D)}
    if not linear:
        raise ShardlineError("training.lora.targets matches no linear layer. Name linear layers, as in '*.q_proj'.")
    backbone = {weight for name, weight in model.base_model.named_parameters() if "pooler" not in name}
    head = [weight for weight in model.parameters() if weight not in backbone and weight not in towers]
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=settings.dropout,
        target_modules=list(linear),
        fan_in_fan_out=isinstance(next(iter(linear.values())), Conv1D),
    )
    with warnings.catch_warnings(action="ignore"):  # peft warns of tied embeddings, which get no adapter here
        peft_model = get_peft_model(model, config)
    embeddings = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]) if train_embeddings else ()
    for weight in [*unfrozen, *(head if train_head else ()), *(module.weight for module in embeddings)]:
        weight.requires_grad_(True)
    return peft_model
