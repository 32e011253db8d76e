"""Reads from a model's config whether its loss has a load-balancing term for a mixture of experts."""

from typing import Any

DISABLE_ROUTER_LOSS_HINT = (
    "To train without the router loss, set its coefficient to 0 in model.overrides, as in `router_aux_loss_coef: 0`."
)
"""The advice that ends an error about an unsupported router loss."""
_TYPES_WITHOUT_ROUTER_LOSS = ("llama4", "llama4_text")
"""The model types whose config has a coefficient that transformers does not use."""


def get_router_loss_coefficient(config: dict[str, Any], overrides: dict[str, Any]) -> float:
    """Returns the weight of the router's load-balancing loss, or 0 if the model has none.

    Published configs turn `output_router_logits` off for inference, so that key counts only in the run's `overrides`.
    """
    if overrides.get("output_router_logits") is False or config["model_type"] in _TYPES_WITHOUT_ROUTER_LOSS:
        return 0.0
    merged = config | overrides
    return float(merged.get("router_aux_loss_coef") or merged.get("aux_loss_coef") or 0)
