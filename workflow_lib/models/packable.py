"""Decides from a model's config whether packed attention gives the same result as the model's usual attention.

Comparing outputs cannot settle that: fresh weights never reach a soft cap, and a large model is compared only in part.

Packing puts several samples end to end in one row, in place of padding each.
"""

from typing import Any

PACKABLE_TYPES = (
    *("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta", "t5", "mt5"),
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
)
"""The model types that can be packed. The tests compare each one, packed, with every sample run alone."""

_UNSUPPORTED_ATTENTION = {
    "gpt_oss": "its attention has sinks",
    **dict.fromkeys(("llama4", "llama4_text"), "its attention depends on a token's place in the row"),
}


def explain_unpackable(config: dict[str, Any], max_length: int) -> str | None:
    """Returns why this model needs padding for samples of up to `max_length` tokens, or None if it can pack them.

    `config` is the model's transformers config as a dict. A model type outside `PACKABLE_TYPES` always gets a reason.
    """
    reason = explain_unsupported_attention(config, max_length)
    if reason or config["model_type"] in PACKABLE_TYPES:
        return reason
    return f"models of the type '{config['model_type']}' are not known to pack rightly"


def explain_unsupported_attention(config: dict[str, Any], max_length: int) -> str | None:
    """Returns the feature of the model's attention that packed attention is known to lack, or None.

    None does not mean that the model can be packed: `explain_unpackable` decides that.
    """
    if config.get("attn_logit_softcapping"):
        return "its attention scores have a soft cap"
    window = config.get("sliding_window")
    if window and max_length > (window // 2 if config.get("use_bidirectional_attention") else window):
        return f"its sliding window of {window:,} tokens is shorter than its longest sample"
    return _UNSUPPORTED_ATTENTION.get(config["model_type"])
