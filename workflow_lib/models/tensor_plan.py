"""Which linear layers tensor parallelism splits, and along which dimension of their weight."""

import re
from typing import Any

from torch import nn

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.modules import find_layer_list

COLWISE, ROWWISE = 0, 1
"""Megatron's column and row parallelism. Each block has both, so its activations are summed once."""

_LAYER_PATTERNS = [
    # BERT, RoBERTa, ELECTRA
    {COLWISE: r"attention\.self\.(query|key|value)|intermediate\.dense", ROWWISE: r"(attention\.)?output\.dense"},
    # Llama, Mistral, Qwen2
    {COLWISE: r"self_attn\.[qkv]_proj|mlp\.(gate|up)_proj", ROWWISE: r"self_attn\.o_proj|mlp\.down_proj"},
]


def build_tensor_parallel_plan(net: Any) -> dict[str, int]:
    """A style fits only if it covers every weight of a layer but its outer norms."""
    prefix, layers = find_layer_list(net)
    weighted = {
        f"{number}.{name}": (name, module)
        for number, layer in enumerate(layers)
        for name, module in layer.named_modules()
        if next(module.parameters(recurse=False), None) is not None and not name.lower().endswith("layernorm")
    }
    for style in _LAYER_PATTERNS:
        plan = {
            f"{prefix}.{path}": dimension
            for path, (name, module) in weighted.items()
            for dimension, pattern in style.items()
            if isinstance(module, nn.Linear) and re.fullmatch(pattern, name)
        }
        if len(plan) == len(weighted):
            return plan
    raise ShardlineError(
        f"parallel.tensor_parallel_size: the layers of '{net.config.model_type}' are neither BERT's nor Llama's, "
        "and cannot be split. Set it to 1; FSDP2 and ZeRO-3 shard any model."
    )


def get_shard_dim(plan: dict[str, int], parameter: str) -> int | None:
    """None for a parameter that every rank holds whole, such as the bias after a sum."""
    module, _, kind = parameter.rpartition(".")
    dimension = plan.get(module)
    return None if kind == "bias" and dimension == ROWWISE else dimension
