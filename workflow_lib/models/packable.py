"""Decides from a model's config whether packed attention gives the same result as the model's usual attention.

Comparing outputs cannot settle that: a short probe never leaves a window, and a large model is compared only in part.

Packing puts several samples end to end in one row, in place of padding each.
"""

from typing import Any

SLIDING_WINDOW_TYPES = (
    *("gemma2", "gemma3", "gemma3_text", "gpt_oss", "mistral", "mixtral", "modernbert", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
)
"""The model types that can be packed even if their sliding window is shorter than a sample."""
PACKABLE_TYPES = (
    *SLIDING_WINDOW_TYPES,
    *("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta", "t5", "mt5"),
    *("cohere", "gemma", "gpt2", "gpt_neox", "granite", "llama", "llama4", "llama4_text"),
    *("olmo", "olmo2", "olmoe", "phi"),
)
"""The model types that can be packed. The tests compare each one, packed, with every sample run alone."""

_UNPACKABLE_REASONS = {
    **dict.fromkeys(("deberta-v2", "mpnet"), "its attention has relative positions, in code that cannot be replaced"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "its linear attention would carry one sample's state into the next"),
}
TESTED_TYPES = frozenset({*PACKABLE_TYPES, *_UNPACKABLE_REASONS})
"""The model types that the tests run, packed or else padded, so that a large model of such a type needs no probe."""


def explain_unpackable(config: dict[str, Any], max_length: int) -> str | None:
    """Returns why this model needs padding for samples of up to `max_length` tokens, or None if it can pack them.

    `config` is the model's transformers config as a dict. A model type outside `PACKABLE_TYPES` always gets a reason.
    """
    model_type, window = config["model_type"], config.get("sliding_window")
    if model_type not in PACKABLE_TYPES:
        return _UNPACKABLE_REASONS.get(model_type, f"models of the type '{model_type}' are not known to pack rightly")
    if window and max_length > window and model_type not in SLIDING_WINDOW_TYPES:
        return f"its sliding window of {window:,} tokens is shorter than its longest sample"
    return None


def describe_padding_fallback(reason: str) -> str:
    """Returns the sentence, without its full stop, that tells the user why a run that would be packed is padded."""
    return f"the model cannot pack, since {reason}. It trains the same steps in padded micro-batches of similar length"
