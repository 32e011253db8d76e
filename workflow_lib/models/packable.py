"""Says from a model's config whether packed attention gives what the model's own attention does.

Comparing outputs cannot settle that: fresh weights never reach a soft cap, and a large model is compared only in part.
"""

from typing import Any

PACKABLE_TYPES = (
    *("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta", "t5", "mt5"),
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
)
"""The tests compare each of these, packed, with every sample run alone."""

_UNSUPPORTED_ATTENTION = {
    "gpt_oss": "its attention has sinks",
    **dict.fromkeys(("llama4", "llama4_text"), "its attention depends on a token's place in the row"),
}


def explain_unpackable(config: dict[str, Any], max_length: int) -> str | None:
    """Returns why samples of up to `longest` tokens must be padded for this model, or None if they can be packed."""
    if obstacle := explain_unsupported_attention(config, max_length):
        return obstacle
    is_known = config["model_type"] in PACKABLE_TYPES
    return None if is_known else f"models of the type '{config['model_type']}' are not known to pack rightly"


def explain_unsupported_attention(config: dict[str, Any], max_length: int) -> str | None:
    """Returns what the model's attention does that packed attention is known to leave out."""
    if config.get("attn_logit_softcapping"):
        return "its attention scores have a soft cap"
    window = config.get("sliding_window")
    if window and max_length > (window // 2 if config.get("use_bidirectional_attention") else window):
        return f"its sliding window of {window:,} tokens is shorter than its longest sample"
    return _UNSUPPORTED_ATTENTION.get(config["model_type"])
