"""Quantises a model's linear layers to int8, for inference on a CPU."""

import warnings

from torch import nn
from torch.ao import quantization


def quantize_linear_layers(model: nn.Module) -> None:
    """Rounds the weights of each output in place. A layer then also rounds its input, by that input's range."""
    # torch's warning points to torchao, which uses `torch._int_mm`. That is slower than fp32 on a CPU with only AVX2.
    with warnings.catch_warnings(action="ignore"):
        quantization.quantize_dynamic(model, {nn.Linear: quantization.per_channel_dynamic_qconfig}, inplace=True)
