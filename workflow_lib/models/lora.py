"""Low-rank adapters, through peft."""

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


def add_lora(net: PreTrainedModel, settings: LoraSettings, *, train_head: bool, train_embeddings: bool) -> Any:
    """Changes the model in place, and freezes the rest of it. Returns peft's wrapper, which can merge and save."""
    chosen = select_modules(net, settings.targets or ["*.{*}.*"], "training.lora.targets")
    chosen = (
        chosen if settings.targets else {name: chosen[name] for name in get_language_modules(net) if name in chosen}
    )
    towers = set(getattr(net, TOWERS_MODULE_NAME, nn.ModuleDict()).parameters())
    unfrozen = [weight for weight in towers if weight.requires_grad]  # `task.frozen` decides for those
    linear = {name: module for name, module in chosen.items() if isinstance(module, nn.Linear | Conv1D)}
    if not linear:
        raise ShardlineError("training.lora.targets matches no linear layer. Name those themselves, as in '*.q_proj'.")
    backbone = {weight for name, weight in net.base_model.named_parameters() if "pooler" not in name}
    head = [weight for weight in net.parameters() if weight not in backbone and weight not in towers]
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=settings.dropout,
        target_modules=list(linear),
        fan_in_fan_out=isinstance(next(iter(linear.values())), Conv1D),
    )
    with warnings.catch_warnings(action="ignore"):  # of tied embeddings, which it is not asked to adapt
        adapted = get_peft_model(net, config)
    embeddings = filter(None, [net.get_input_embeddings(), net.get_output_embeddings()]) if train_embeddings else ()
    for weight in [*unfrozen, *(head if train_head else ()), *(module.weight for module in embeddings)]:
        weight.requires_grad_(True)
    return adapted
