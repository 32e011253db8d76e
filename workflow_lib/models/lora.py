"""Adds low-rank adapters (LoRA or DoRA) to a model through peft, and merges or saves them one weight at a time."""

import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.core.module_patterns import compile_module_pattern
from workflow_lib.models.modules import get_language_modules, select_modules
from workflow_lib.models.settings import LoraSettings
from workflow_lib.models.towers import TOWERS_MODULE_NAME
from workflow_lib.models.weight_sources import Rows, WeightSource, get_weight_source, set_weight_source

_ADAPTER = "default"


def add_lora(
    model: PreTrainedModel, settings: LoraSettings, device: torch.device, *, train_head: bool, train_embeddings: bool
) -> None:
    """Adds adapters to the model in place. With `settings.quantize`, the frozen layers will be quantised on `device`.

    If `device` is the meta device, the adapters stay there, for a model that is only looked at.

    All other weights are frozen, except trainable towers, `settings.modules_to_save` and, if asked for, the head and
    the embeddings.

    Towers are the modules that encode images, time series or graphs for the language model. The head is every weight
    outside the towers and the base model, and also the pooler. The embeddings are those of the input and the output.
    """
    towers = set(getattr(model, TOWERS_MODULE_NAME, nn.ModuleDict()).parameters())
    backbone = {weight for name, weight in model.base_model.named_parameters() if "pooler" not in name}
    saved = {weight for module in _select_modules_to_save(model, settings).values() for weight in module.parameters()}
    unfrozen = saved | {weight for weight in towers if weight.requires_grad}  # `task.frozen` decides for the towers
    if train_head:
        unfrozen |= set(model.parameters()) - backbone - towers
    if train_embeddings:
        unfrozen |= {m.weight for m in (model.get_input_embeddings(), model.get_output_embeddings()) if m}

    targets = select_modules(model, settings.targets or ["*.{*}.*"], "training.lora.targets")
    if not settings.targets:
        targets = {name: targets[name] for name in get_language_modules(model) if name in targets}
    linear = {name: m for name, m in targets.items() if type(m) in (nn.Linear, Conv1D) and m.weight not in saved}
    if not linear:
        raise ShardlineError("training.lora.targets matches no linear layer. Name linear layers, as in '*.q_proj'.")
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=settings.dropout,
        use_dora=settings.dora,
        target_modules=list(linear),
        fan_in_fan_out=isinstance(next(iter(linear.values())), Conv1D),
    )
    with warnings.catch_warnings(action="ignore"):  # peft warns of tied embeddings, which get no adapter here
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    for weight in unfrozen:
        weight.requires_grad_(True)
    if settings.quantize:
        _quantize_frozen_layers(model, device)
    for _, layer in _iter_lora_layers(model):
        if device.type != "meta":
            _initialize_adapter(layer, settings)
            continue
        for name, weight in layer.named_parameters():
            if name.startswith("lora_"):
                set_weight_source(weight, WeightSource.zeros(weight.shape, torch.float32, is_pretrained=False))


def remove_adapters(model: PreTrainedModel, sources: Mapping[str, WeightSource]) -> dict[str, WeightSource]:
    """Returns the sources of `model` as they were before `add_lora`, under the names that they had then."""
    plain = {name: source for name, source in sources.items() if ".lora_" not in name}
    for name, layer in _iter_quantized_layers(model):
        del plain[f"{name}.blocks"]
        plain[f"{name}.weight"] = layer.original
    return {name.replace(".base_layer.", "."): source for name, source in plain.items()}


def merge_adapters(model: PreTrainedModel, sources: Mapping[str, WeightSource]) -> dict[str, WeightSource]:
    """Returns the sources of a plain model that gives the outputs of `model`, with its adapters and quantised layers.

    `sources` has the values of the parameters of `model`, by name.
    """
    merged = remove_adapters(model, sources)
    for name, layer in _iter_quantized_layers(model):
        merged[f"{name.removesuffix('.base_layer')}.weight"] = layer.dequantized_source()

    def merge(name: str, layer: Any, base: WeightSource, rows: Rows) -> Tensor:
        down, up = (sources[f"{name}.lora_{part}.{_ADAPTER}.weight"].read(...) for part in "AB")
        weight = base.read(...).float()
        weight = torch.addmm(weight.T if layer.fan_in_fan_out else weight, up, down, alpha=layer.scaling[_ADAPTER])
        if magnitude := sources.get(f"{name}.lora_magnitude_vector.{_ADAPTER}.weight"):
            weight *= (magnitude.read(...) / weight.norm(dim=1))[:, None]
        return (weight.T if layer.fan_in_fan_out else weight)[rows]

    for name, layer in _iter_lora_layers(model):
        base = merged[key := f"{name}.weight"]
        merged[key] = replace(base, dtype=torch.float32, read=partial(merge, name, layer, base))
    return merged


def save_adapter(model: Any, settings: LoraSettings, trained: Mapping[str, Tensor], folder: Path) -> None:
    """Writes the `trained` weights of a model with adapters, which are keyed by name, to `folder` in peft's format."""
    tensors = get_peft_model_state_dict(model, dict(trained), save_embedding_layers=False)
    # A new head and grown embeddings go under their own names, where peft loads them beside the adapter's matrices.
    tensors |= {name: tensor for name, tensor in trained.items() if ".lora_" not in name}
    tensors = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    uses = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    to_save = [  # peft would copy a tied weight, and so untie it
        name
        for name, module in _select_modules_to_save(model, settings).items()
        if all(weight.requires_grad and sum(use is weight for use in uses) == 1 for weight in module.parameters())
    ]
    config = model.peft_config[_ADAPTER].to_dict() | {
        "inference_mode": True,
        "modules_to_save": to_save or None,
        "auto_mapping": {"base_model_class": type(model).__name__, "parent_library": type(model).__module__},
    }
    atomic_write_text(folder / "adapter_config.json", json.dumps(config, indent=2, sort_keys=True, default=sorted))


def _select_modules_to_save(model: nn.Module, settings: LoraSettings) -> dict[str, nn.Module]:
    names = [name for name, _ in model.named_modules()]
    patterns = [
        f"*.{pattern}" if any(map(compile_module_pattern(f"*.{pattern}").fullmatch, names)) else pattern
        for pattern in settings.modules_to_save
    ]
    whole = [pattern for pattern in settings.modules_to_save if pattern in names]
    return select_modules(model, [*patterns, *whole], "training.lora.modules_to_save")


def _iter_lora_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, LoraLayer))


def _iter_quantized_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if hasattr(module, "dequantized_source"))


def _quantize_frozen_layers(model: PreTrainedModel, device: torch.device) -> None:
    """Quantises the linear layers that transformers would: all but the LM head, and those that need fp32."""
    from workflow_lib.models.nf4 import Nf4Linear  # bitsandbytes is optional

    needs_fp32 = set(model._keep_in_fp32_modules or ())
    for name, module in get_language_modules(model).items():
        is_exempt = module is model.get_output_embeddings() or needs_fp32.intersection(name.split("."))
        if type(module) in (nn.Linear, Conv1D) and not module.weight.requires_grad and not is_exempt:
            model.set_submodule(name, Nf4Linear(module, device))  # type: ignore[arg-type]


def _initialize_adapter(layer: Any, settings: LoraSettings) -> None:
    """Gives an adapter that peft built on the meta device the values that peft gives one on a loaded model."""
    layer.lora_A[_ADAPTER] = nn.Linear(layer.in_features, settings.rank, bias=False)
    layer.lora_B[_ADAPTER] = nn.Linear(settings.rank, layer.out_features, bias=False)
    layer.reset_lora_parameters(_ADAPTER, True)
    if not settings.dora:
        return
    is_quantized = hasattr(layer.base_layer, "dequantized_source")
    base = layer.base_layer.dequantized_source() if is_quantized else get_weight_source(layer.base_layer.weight)

    def read_norms(rows: Rows) -> Tensor:
        norms: Tensor = (base.read(...).T[rows] if layer.fan_in_fan_out else base.read(rows)).float().norm(dim=1)
        return norms

    magnitude = layer.lora_magnitude_vector[_ADAPTER].weight = nn.Parameter(
        torch.empty(layer.out_features, device="meta")
    )
    set_weight_source(magnitude, WeightSource(magnitude.shape, torch.float32, read_norms, base.is_pretrained))
