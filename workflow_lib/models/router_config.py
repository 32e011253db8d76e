"""Reads from a model's config whether its loss has a term that balances a mixture of experts."""

from typing import Any

DISABLE_ROUTER_LOSS_HINT = (
    "To train without it, set its coefficient to 0 in model.overrides, as in `router_aux_loss_coef: 0`."
)
_TYPES_WITHOUT_ROUTER_LOSS = ("llama4", "llama4_text")
"""Their configs have a coefficient, which transformers does not use."""


def get_router_loss_coefficient(config: dict[str, Any], overrides: dict[str, Any]) -> float:
    """Published configs have `output_router_logits` off, for inference. So only a run's own override turns it off."""
    if overrides.get("output_router_logits") is False or config["model_type"] in _TYPES_WITHOUT_ROUTER_LOSS:
        return 0.0
    given = (config | overrides).get
    return float(given("router_aux_loss_coef") or given("aux_loss_coef") or 0)
