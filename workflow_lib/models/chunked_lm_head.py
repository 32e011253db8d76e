"""The vocabulary projection, only where there is a label and a few tokens at a time, so that logits are never held."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from workflow_lib.core.errors import ShardlineError

MAX_LOGITS_PER_CHUNK = 1 << 25
TOLERANCE = 1e-3

LogitsTransform = Callable[[Tensor], Tensor]


class LabelScores(NamedTuple):
    log_probs: Tensor
    is_argmax: Tensor


def score_labels(
    net: PreTrainedModel, inputs: dict[str, Any], positions: Tensor, labels: Tensor
) -> tuple[LabelScores, Any]:
    """The labels' scores at these positions of the flattened output, and the model's outputs but for its logits.

    The model's own forward pass runs, and calls the projection once, as ZeRO-3 and FSDP expect of every rank.
    """
    projection, found = net.get_output_embeddings(), []

    def project(states: Tensor) -> tuple[Tensor, Tensor]:
        chosen = states.flatten(0, -2)[positions]
        return _ChunkedLogProbs.apply(chosen, projection.weight, projection.bias, labels, _build_logits_transform(net))  # type: ignore[no-any-return, no-untyped-call]

    def keep(module: nn.Module, arguments: Any, scores: tuple[Tensor, Tensor]) -> Tensor:
        found.append(LabelScores(*scores))
        return scores[0].new_zeros(1, 1, 1)

    own = vars(projection).get("forward")
    if isinstance(projection, nn.Linear):  # otherwise it is on another pipeline stage
        projection.forward = project  # type: ignore[assignment]
    try:
        with projection.register_forward_hook(keep):
            outputs = net(**inputs)
    finally:
        vars(projection).pop("forward", None)
        vars(projection).update({"forward": own} if own else {})
    return found[0], outputs


@torch.no_grad()
def check_chunked_lm_head(net: PreTrainedModel, name: str) -> None:
    """Some models scale or cap their logits in ways of their own."""
    ids = torch.arange(5, 13, device=net.device)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if net.config.is_encoder_decoder else {})
    plain = _get_logits(net(**inputs))[0].log_softmax(-1).gather(1, ids.T)[:, 0]
    is_linear = type(net.get_output_embeddings()) is nn.Linear
    ours = score_labels(net, inputs, ids[0] - 5, ids[0])[0].log_probs if is_linear else None
    if ours is None or not torch.allclose(ours, plain, atol=TOLERANCE):
        raise ShardlineError(
            f"{name} does more to its logits than one linear layer, a scale or a cap, so its loss cannot be taken in "
            "chunks. Choose another model, and keep LoRA off the output layer."
        )


def _get_logits(outputs: Any) -> Tensor:
    """They come first, except after a router's loss."""
    logits: Tensor = outputs.get("logits", outputs[0])
    return logits


def _build_logits_transform(net: PreTrainedModel) -> LogitsTransform:
    """What BART, Cohere, Granite and Gemma do after the projection."""
    config, bias = net.config, getattr(net, "final_logits_bias", None)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)

    def finish(logits: Tensor) -> Tensor:
        logits = logits if bias is None else logits + bias
        logits = logits if scale == 1 else logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    return finish


class _ChunkedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, finish: LogitsTransform
    ) -> tuple[Tensor, Tensor]:
        device = states.device.type
        context.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        context.finish = finish
        context.save_for_backward(states, weight, bias, labels)
        scores, is_likeliest = (
            states.new_empty(len(labels), dtype=torch.float32),
            torch.empty_like(labels, dtype=torch.bool),
        )
        cast = weight.to(context.dtype)
        for rows in _chunk_slices(len(labels), len(weight)):
            logits = finish(_compute_logits(states[rows], cast, bias))
            scores[rows] = -functional.cross_entropy(logits, labels[rows], reduction="none")
            is_likeliest[rows] = logits.argmax(-1) == labels[rows]
        context.mark_non_differentiable(is_likeliest)
        return scores, is_likeliest

    @staticmethod
    def backward(context: Any, incoming: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """Computes each chunk's logits again."""
        states, weight, bias, labels = context.saved_tensors
        cast, (_, weight_trains, bias_trains, *_) = weight.to(context.dtype), context.needs_input_grad
        to_states = torch.empty_like(states)
        to_weight = torch.zeros_like(weight, dtype=torch.float32) if weight_trains else None
        to_bias = torch.zeros_like(bias, dtype=torch.float32) if bias_trains else None
        for rows in _chunk_slices(len(labels), len(weight)):
            logits = _compute_logits(states[rows], cast, bias).requires_grad_()
            with torch.enable_grad():
                losses = functional.cross_entropy(context.finish(logits), labels[rows], reduction="none")
            (to_logits,) = torch.autograd.grad(losses, logits, -incoming[rows].float())
            if to_bias is not None:
                to_bias += to_logits.sum(0)
            to_logits = to_logits.to(cast.dtype)
            to_states[rows] = to_logits @ cast
            if to_weight is not None:
                to_weight += to_logits.T @ states[rows].to(cast.dtype)
        return to_states, to_weight, to_bias, None, None


def _compute_logits(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(states.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)).float()


def _chunk_slices(rows: int, vocabulary: int) -> list[slice]:
    size = max(1, MAX_LOGITS_PER_CHUNK // vocabulary)
    return [slice(start, start + size) for start in range(0, rows, size)]
