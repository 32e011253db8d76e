"""Applies the LM head only at labelled positions, a chunk of tokens at a time, so the full logits are never held."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.linear_cross_entropy import (
    LabelScores,
    LogitsTransform,
    compute_label_scores,
    linear_cross_entropy,
)

TOLERANCE = 1e-3
"""The most that a chunked log-probability may differ from the model's in `check_chunked_lm_head`."""

_Result = TypeVar("_Result")


def score_labels(
    model: PreTrainedModel, inputs: dict[str, Any], positions: Tensor, labels: Tensor, with_argmax: bool = False
) -> tuple[LabelScores, Any]:
    """Runs the model, and returns the scores of `labels` at `positions` of the flattened output, and its outputs.

    The output at `positions[i]` must predict the token id `labels[i]`. Nothing is shifted here for a causal model. The
    logits in the model's outputs are a dummy.
    """
    head = partial(compute_label_scores, labels=labels, transform=_get_logits_transform(model), with_argmax=with_argmax)
    return _run_with_head(model, inputs, positions, head)


def sum_label_losses(
    model: PreTrainedModel, inputs: dict[str, Any], positions: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Any]:
    """Runs the model as `score_labels` does, but returns only the weighted sum of the cross-entropies, and the outputs.

    Its gradient is cheaper than that of the same sum over the result of `score_labels`.
    """
    head = partial(linear_cross_entropy, labels=labels, transform=_get_logits_transform(model), weights=weights)
    return _run_with_head(model, inputs, positions, head)


@torch.no_grad()
def check_chunked_lm_head(model: PreTrainedModel, name: str) -> None:
    """Raises unless `score_labels` agrees with the model's logits, which some models transform in unknown ways.

    `name` is the model's name in the error message.
    """
    ids = torch.arange(5, 13, device=model.device)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    outputs = model(**inputs)
    logits = outputs.get("logits", outputs[0])  # the logits come first, except after a router loss
    expected = logits[0].log_softmax(-1).gather(1, ids.T)[:, 0]
    is_linear = type(model.get_output_embeddings()) is nn.Linear
    chunked = score_labels(model, inputs, ids[0] - 5, ids[0])[0].log_probs if is_linear else None
    if chunked is None or not torch.allclose(chunked, expected, atol=TOLERANCE):
        raise ShardlineError(
            f"{name} does more to its logits than one linear layer, a scale or a cap, so its loss cannot be taken in "
            "chunks. Choose another model, and keep LoRA off the output layer."
        )


def _run_with_head(
    model: PreTrainedModel,
    inputs: dict[str, Any],
    positions: Tensor,
    head: Callable[[Tensor, Tensor, Tensor | None], _Result],
) -> tuple[_Result, Any]:
    """Returns what `head` makes of the states at `positions` and the LM head's weight and bias, and the outputs.

    The model's usual forward pass runs and calls the LM head once, as ZeRO-3 and FSDP expect of every rank.
    """
    lm_head, captured = model.get_output_embeddings(), []

    def chunked_forward(hidden_states: Tensor) -> _Result:
        return head(hidden_states.flatten(0, -2).index_select(0, positions), lm_head.weight, lm_head.bias)

    def capture_result(module: nn.Module, args: Any, result: _Result) -> Tensor:
        captured.append(result)
        return positions.new_zeros(1, 1, 1, dtype=torch.float32)

    earlier_patch = vars(lm_head).get("forward")  # accelerate's, on a model that is split over devices
    if isinstance(lm_head, nn.Linear):  # otherwise it is on another pipeline stage
        lm_head.forward = chunked_forward  # type: ignore[assignment]
    try:
        with lm_head.register_forward_hook(capture_result):
            outputs = model(**inputs)
    finally:
        vars(lm_head).pop("forward", None)
        vars(lm_head).update({"forward": earlier_patch} if earlier_patch else {})
    return captured[0], outputs


def _get_logits_transform(model: PreTrainedModel) -> LogitsTransform:
    """Returns what BART, Cohere, Granite and Gemma apply to the output of the LM head."""
    config, bias = model.config, getattr(model, "final_logits_bias", None)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return LogitsTransform(bias, scale, getattr(config, "final_logit_softcapping", None))
