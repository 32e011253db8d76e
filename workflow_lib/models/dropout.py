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
    is_rehearsal = not torch.compiler.is_compiling() and isinstance(states, FakeTensor)
    if not states.is_cpu or is_rehearsal or not 0 < threshold < _NUM_LEVELS:
        return functional.dropout(states, probability)
    draw = _draw_mask_in_graph if torch.compiler.is_compiling() else _draw_mask
    keep = draw(torch.randint(2**62, ()), states.numel(), threshold).view(states.shape)
    return states * (keep.to(states.dtype) * (_NUM_LEVELS / (_NUM_LEVELS - threshold)))


def _draw_mask(seed: Tensor, size: int, threshold: int) -> Tensor:
    """Returns 1 for each element that is kept, as uint8, which torch converts far faster than it does booleans."""
    bits = np.random.SFC64(int(seed)).random_raw(-(-size // 4))
    return torch.from_numpy((bits.view(np.uint16)[:size] >= threshold).view(np.uint8))


_draw_mask_in_graph = torch.library.custom_op("shardline::dropout_mask", _draw_mask, mutates_args=())
_draw_mask_in_graph.register_fake(lambda seed, size, threshold: seed.new_empty(size, dtype=torch.uint8))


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
