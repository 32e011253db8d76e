"""Decides which linear layers tensor parallelism splits, and along which dimension of their weight."""

import re
from typing import Any

from torch import nn

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.modules import find_layer_list

COLWISE, ROWWISE = 0, 1
"""The weight dimension that a column-parallel or a row-parallel layer is split along, as in Megatron.

Each attention or MLP block has layers of both kinds, so its activations are all-reduced once.
"""

_LAYER_PATTERNS = [
    # BERT, RoBERTa, ELECTRA
    {COLWISE: r"attention\.self\.(query|key|value)|intermediate\.dense", ROWWISE: r"(attention\.)?output\.dense"},
    # Llama, Mistral, Qwen2
    {COLWISE: r"self_attn\.[qkv]_proj|mlp\.(gate|up)_proj", ROWWISE: r"self_attn\.o_proj|mlp\.down_proj"},
]
_OUTER_NORM = r"\w*layernorm|(attention\.)?output\.LayerNorm"
"""Norms of the whole hidden state. A norm inside attention would get only the gradient of one rank's heads."""


def build_tensor_parallel_plan(model: Any) -> dict[str, int]:
    """Returns `COLWISE` or `ROWWISE` for each linear module in the model's layers, by the module's name.

    Raises unless the patterns of one model family cover every weight of the layers, except their outer norms.
    """
    prefix, layers = find_layer_list(model)
    weighted = {
        f"{index}.{name}": (name, module)
        for index, layer in enumerate(layers)
        for name, module in layer.named_modules()
        if next(module.parameters(recurse=False), None) is not None and not re.fullmatch(_OUTER_NORM, name)
    }
    for patterns in _LAYER_PATTERNS:
        plan = {
            f"{prefix}.{path}": dim
            for path, (name, module) in weighted.items()
            for dim, pattern in patterns.items()
            if isinstance(module, nn.Linear) and re.fullmatch(pattern, name)
        }
        if len(plan) == len(weighted):
            return plan
    raise ShardlineError(
        f"parallel.tensor_parallel_size: the layers of '{model.config.model_type}' are neither BERT's nor Llama's, "
        "and cannot be split. Set it to 1; FSDP2 and ZeRO-3 shard any model."
    )


def get_shard_dim(plan: dict[str, int], parameter: str) -> int | None:
    """Returns the dimension along which a parameter is split, or None if it is replicated, like a row-parallel bias."""
    module, _, kind = parameter.rpartition(".")
    dim = plan.get(module)
    return None if kind == "bias" and dim == ROWWISE else dim
