"""Prepares a model's frozen weights for computing under torch's autocast, or in fp32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from workflow_lib.models.weight_sources import replace_parameters


def upcast_frozen_weights(model: nn.Module, compute_dtype: torch.dtype) -> None:
    """Casts to fp32 those weights in half precision that cannot be used as they are.

    Under autocast, matrices stay as they are, since autocast casts them for each product. Norms and biases become fp32,
    as do the outputs of embeddings, so that the activations are those of a model in fp32. Quantised weights are kept.
    """

    def upcast(weight: nn.Parameter) -> Tensor:
        is_usable = not weight.is_floating_point() or (weight.ndim > 1 and compute_dtype != torch.float32)
        return weight if is_usable else weight.float()

    replace_parameters(model, upcast)
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.dtype != torch.float32:
            module.register_forward_hook(lambda module, args, output: output.float())


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Returns the context that computes in `dtype`, which does nothing for fp32."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
