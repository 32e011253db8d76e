"""Applies the LM head only at labelled positions, a chunk of tokens at a time, so the full logits are never held."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from workflow_lib.core.errors import ShardlineError

MAX_LOGITS_PER_CHUNK = 1 << 25
"""The most logits (tokens times vocabulary size) that are computed at once."""
TOLERANCE = 1e-3
"""The most that a chunked log-probability may differ from the model's in `check_chunked_lm_head`."""

LogitsTransform = Callable[[Tensor], Tensor]
"""The bias, scale or soft cap that a model applies to the output of its LM head."""


class LabelScores(NamedTuple):
    """Holds, for each label, its log-probability and whether it is the model's most likely token.

    Both tensors have the shape (labels,). `log_probs` is in fp32 and has a gradient, and `is_argmax` is boolean.
    """

    log_probs: Tensor
    is_argmax: Tensor


def score_labels(
    model: PreTrainedModel, inputs: dict[str, Any], positions: Tensor, labels: Tensor
) -> tuple[LabelScores, Any]:
    """Runs the model, and returns the scores of `labels` at `positions` of the flattened output, and its outputs.

    The logits in those outputs are a dummy. The model's usual forward pass runs and calls the LM head once, as ZeRO-3
    and FSDP expect of every rank.

    The output at `positions[i]` must predict the token id `labels[i]`. Nothing is shifted here for a causal model.
    """
    lm_head, captured = model.get_output_embeddings(), []

    def chunked_forward(hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        states, transform = hidden_states.flatten(0, -2)[positions], _build_logits_transform(model)
        return _ChunkedLogProbs.apply(states, lm_head.weight, lm_head.bias, labels, transform)  # type: ignore[no-any-return, no-untyped-call]

    def capture_scores(module: nn.Module, args: Any, scores: tuple[Tensor, Tensor]) -> Tensor:
        captured.append(LabelScores(*scores))
        return scores[0].new_zeros(1, 1, 1)

    earlier_patch = vars(lm_head).get("forward")
    if isinstance(lm_head, nn.Linear):  # otherwise it is on another pipeline stage
        lm_head.forward = chunked_forward  # type: ignore[assignment]
    try:
        with lm_head.register_forward_hook(capture_scores):
            outputs = model(**inputs)
    finally:
        vars(lm_head).pop("forward", None)
        vars(lm_head).update({"forward": earlier_patch} if earlier_patch else {})
    return captured[0], outputs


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


def _build_logits_transform(model: PreTrainedModel) -> LogitsTransform:
    """Returns the function that BART, Cohere, Granite and Gemma apply to the output of the LM head."""
    config, bias = model.config, getattr(model, "final_logits_bias", None)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)

    def transform(logits: Tensor) -> Tensor:
        logits = logits if bias is None else logits + bias
        logits = logits if scale == 1 else logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    return transform


class _ChunkedLogProbs(torch.autograd.Function):
    """Computes the labels' log-probabilities chunk by chunk. The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, transform: LogitsTransform
    ) -> tuple[Tensor, Tensor]:
        """Returns each label's log-probability in fp32, and whether the label has the highest logit."""
        device = states.device.type
        ctx.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        ctx.transform = transform
        ctx.save_for_backward(states, weight, bias, labels)
        log_probs = states.new_empty(len(labels), dtype=torch.float32)
        is_argmax = torch.empty_like(labels, dtype=torch.bool)
        cast_weight = weight.to(ctx.dtype)
        for rows in _chunk_slices(len(labels), len(weight)):
            logits = transform(_compute_logits(states[rows], cast_weight, bias))
            log_probs[rows] = -functional.cross_entropy(logits, labels[rows], reduction="none")
            is_argmax[rows] = logits.argmax(-1) == labels[rows]
        ctx.mark_non_differentiable(is_argmax)
        return log_probs, is_argmax

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradients of the states, the weight and the bias, with None for a frozen weight or bias."""
        states, weight, bias, labels = ctx.saved_tensors
        cast_weight, grad_states = weight.to(ctx.dtype), torch.empty_like(states)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in _chunk_slices(len(labels), len(weight)):
            logits = _compute_logits(states[rows], cast_weight, bias).requires_grad_()
            with torch.enable_grad():
                losses = functional.cross_entropy(ctx.transform(logits), labels[rows], reduction="none")
            (grad_logits,) = torch.autograd.grad(losses, logits, -grad_output[rows].float())
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            grad_logits = grad_logits.to(ctx.dtype)
            grad_states[rows] = grad_logits @ cast_weight
            if grad_weight is not None:
                grad_weight += grad_logits.T @ states[rows].to(ctx.dtype)
        return grad_states, grad_weight, grad_bias, None, None


def _compute_logits(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(states.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)).float()


def _chunk_slices(num_rows: int, vocab_size: int) -> list[slice]:
    size = max(1, MAX_LOGITS_PER_CHUNK // vocab_size)
    return [slice(start, start + size) for start in range(0, num_rows, size)]
