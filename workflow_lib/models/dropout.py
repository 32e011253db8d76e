"""Provides a faster dropout for the CPU, where torch's spends a tenth of a training step drawing random numbers."""

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn import functional

_NUM_LEVELS = 2**16


def dropout(states: Tensor, probability: float) -> Tensor:
    """Applies dropout, with 16 random bits for each element on the CPU, and with torch's function elsewhere.

    The bits come from a generator that is seeded from torch's, so seeding and activation checkpointing work as usual.
    """
    threshold = round(probability * _NUM_LEVELS)
    if states.device.type != "cpu" or isinstance(states, FakeTensor) or not 0 < threshold < _NUM_LEVELS:
        return functional.dropout(states, probability)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-states.numel() // 4))
    keep = bits.view(np.uint16)[: states.numel()] >= threshold
    mask = np.multiply(keep, _NUM_LEVELS / (_NUM_LEVELS - threshold), dtype=np.float32)
    return states * torch.from_numpy(mask).view(states.shape).to(states.dtype)


class Dropout(nn.Dropout):
    """An `nn.Dropout` that uses this module's faster `dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        """Applies dropout in training mode, and otherwise returns the input unchanged."""
        return dropout(input, self.p) if self.training else input


def disable_dropout(model: nn.Module) -> None:
    """Sets every dropout rate in the model to 0, including the rates that attention layers keep as plain numbers."""
    for module in model.modules():
        for name in ("p",) if isinstance(module, nn.Dropout) else ("attention_dropout", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def use_fast_dropout(model: nn.Module) -> None:
    """Replaces every `nn.Dropout` in the model by a `Dropout`, in place."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, Dropout(child.p).train(child.training))
