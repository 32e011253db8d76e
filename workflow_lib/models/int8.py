"""Quantises a model's linear layers to int8, for inference on a CPU."""

import warnings

from torch import nn
from torch.ao import quantization
from transformers.pytorch_utils import Conv1D

from workflow_lib.core.errors import ShardlineError


def quantize_linear_layers(model: nn.Module) -> None:
    """Rounds the weights of each output in place. A layer then also rounds its input, by that input's range."""
    if any(isinstance(module, Conv1D) for module in model.modules()):
        raise ShardlineError("int8 cannot quantise the `Conv1D` layers of a model like GPT-2. Use another precision.")
    # torch's warning points to torchao, which uses `torch._int_mm`. That is slower than fp32 on a CPU with only AVX2.
    with warnings.catch_warnings(action="ignore"):
        quantization.quantize_dynamic(model, {nn.Linear: quantization.per_channel_dynamic_qconfig}, inplace=True)
