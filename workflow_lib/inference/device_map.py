"""Loads a model for inference onto one device or, if it is too large for one, splits its layers over several.

Layers for which no device has room stay in their files, and are read again for each batch.
"""

import gc
import logging
from collections import UserDict
from collections.abc import Mapping

import psutil
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor, nn

from workflow_lib.core.formatting import format_bytes
from workflow_lib.models.autocast import upcast_frozen_weights
from workflow_lib.models.modules import find_layer_list
from workflow_lib.models.weight_sources import WeightSource, get_weight_source, get_weight_sources, replace_parameters

WEIGHTS_SHARE = 0.75
"""The share of a device's memory that weights may take. The rest is for activations."""

log = logging.getLogger(__name__)


def get_weight_budgets(device: torch.device, host_bytes: float | None = None) -> dict[torch.device, float]:
    """Returns the bytes that weights may take on each visible GPU, or on the CPU if `device` is the CPU.

    `host_bytes` is the job's memory. By default it is the machine's available memory.
    """
    gc.collect()  # an earlier model, such as DPO's reference, may not have been freed yet
    if device.type == "cpu":
        return {device: WEIGHTS_SHARE * (host_bytes or psutil.virtual_memory().available)}
    torch.cuda.empty_cache()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return {gpu: WEIGHTS_SHARE * torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}


def load_for_inference(net: nn.Module, dtype: torch.dtype, budgets: Mapping[torch.device, float]) -> None:
    """Reads a meta model's weights, for computing in `dtype`. Its inputs must then be on the first of the devices."""
    net.requires_grad_(False)
    replace_parameters(net, lambda weight: weight.to(get_weight_source(weight).dtype))
    upcast_frozen_weights(net, dtype)
    main_device = next(iter(budgets))
    elsewhere = _assign_layers(net, budgets) if _count_bytes(net) > budgets[main_device] else {}
    devices = {weight: device for layer, device in elsewhere.items() for weight in layer.parameters()}

    def load(weight: nn.Parameter) -> Tensor:
        device = devices.get(weight, main_device)
        return get_weight_source(weight).read(...).to(device, weight.dtype) if device else weight

    replace_parameters(net, load)
    for module in net.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(main_device))
    for layer, device in elsewhere.items():
        offload = {} if device else {"offload": True, "weights_map": _WeightsOnDisk(get_weight_sources(layer))}
        hook = AlignDevicesHook(device or main_device, io_same_device=True, place_submodules=True, **offload)
        add_hook_to_module(layer, hook)


def _assign_layers(net: nn.Module, budgets: Mapping[torch.device, float]) -> dict[nn.Module, torch.device | None]:
    """Returns the device of each layer that the first device has no room for, or None where no device has room."""
    layers, free, main_device = find_layer_list(net)[1], dict(budgets), next(iter(budgets))
    free[main_device] -= _count_bytes(net) - _count_bytes(layers)
    devices = {}
    for layer in layers:
        devices[layer] = device = next((device for device in free if free[device] >= _count_bytes(layer)), None)
        if device:
            free[device] -= _count_bytes(layer)
    if on_disk := list(devices.values()).count(None):
        size, slow = format_bytes(_count_bytes(net)), f"{on_disk} of its {len(layers)} layers"
        log.warning("The model takes %s, so %s are read again for each batch, which is slow.", size, slow)
    return {layer: device for layer, device in devices.items() if device != main_device}


def _count_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


class _WeightsOnDisk(UserDict[str, WeightSource]):
    def __getitem__(self, name: str) -> Tensor:  # type: ignore[override]
        return self.data[name].read(...)
