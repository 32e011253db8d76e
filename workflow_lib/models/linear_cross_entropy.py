"""Computes a linear layer and the cross-entropy of its logits together, a chunk of tokens at a time.

Neither library's version serves. torch's `linear_cross_entropy` is missing from torch 2.11, and has no soft cap and no
argmax. Liger's runs only on a GPU, and makes the host wait for it, by `.item()`, in every call. Both weigh classes, not
tokens.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

MAX_LOGITS_PER_CHUNK = 1 << 25
"""The most logits (tokens times vocabulary size) of one matrix product, unless a trained weight is larger still."""
MAX_FP32_LOGITS_ON_CPU = 1 << 19
"""The most logits whose softmax a CPU takes at once, so that their fp32 copies stay in its cache."""


@dataclass(frozen=True)
class LogitsTransform:
    """Holds what a model applies to the output of its LM head, in this order. None of it is trained."""

    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None


class LabelScores(NamedTuple):
    """Holds, for each label, its log-probability and whether it is the model's most likely token.

    Both tensors have the shape (labels,). `log_probs` is in fp32 and has a gradient. `is_argmax` is boolean, or None if
    it was not asked for.
    """

    log_probs: Tensor
    is_argmax: Tensor | None


def compute_label_scores(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, transform: LogitsTransform, with_argmax: bool
) -> LabelScores:
    """Returns the scores of the labels, for any loss. The backward pass computes the logits again."""
    return LabelScores(*_LabelScores.apply(states, weight, bias, labels, transform, with_argmax))  # type: ignore[no-untyped-call]


def linear_cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, transform: LogitsTransform, weights: Tensor
) -> Tensor:
    """Returns the sum of the labels' cross-entropies, each times its entry of `weights`, in fp32.

    The gradients are computed along with the loss, which takes three matrix products in place of four. That is not
    done in fp16, where they need the loss scale to stay in range, and only the backward pass is given that scale.
    """
    if not torch.is_grad_enabled() or _get_compute_dtype(weight) == torch.float16:
        return -(compute_label_scores(states, weight, bias, labels, transform, False).log_probs * weights).sum()
    return _SummedLoss.apply(states, weight, bias, labels, transform, weights)  # type: ignore[no-any-return, no-untyped-call]


class _LabelScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        transform: LogitsTransform,
        with_argmax: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns each label's log-probability, and if asked, whether the label has the highest logit."""
        ctx.dtype, ctx.transform = _get_compute_dtype(weight), transform
        ctx.save_for_backward(states, weight, bias, labels)
        return _Head(weight, bias, transform, ctx.dtype).score(states, labels, with_argmax)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        """Returns the gradients of the states, the weight and the bias, with None for any that is frozen."""
        states, weight, bias, labels = ctx.saved_tensors
        head = _Head(weight, bias, ctx.transform, ctx.dtype)
        _, grads = head.differentiate(states, labels, -grad_output, ctx.needs_input_grad[:3])
        return *grads, None, None, None


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        transform: LogitsTransform,
        weights: Tensor,
    ) -> Tensor:
        """Returns the weighted sum of the cross-entropies, and keeps its gradients for `backward`."""
        head = _Head(weight, bias, transform, _get_compute_dtype(weight))
        log_probs, grads = head.differentiate(states, labels, weights, ctx.needs_input_grad[:3])
        ctx.save_for_backward(*grads)
        return -(log_probs * weights).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the kept gradients times `grad_output`. They are scaled in place, so torch refuses a second call."""
        return *(grad if grad is None else grad.float().mul_(grad_output) for grad in ctx.saved_tensors), *[None] * 3


class _Head:
    """Applies an LM head to chunks of tokens, with matrix products in `dtype` and the softmax in fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, transform: LogitsTransform, dtype: torch.dtype) -> None:
        self._weight, self._bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        self._transform, self._dtype = transform, dtype
        self._chunk_size = max(1, MAX_LOGITS_PER_CHUNK // len(weight))
        # Fake tensors rehearse a GPU's memory, and would take seconds for thousands of small blocks.
        is_cached = weight.is_cpu and not isinstance(weight, FakeTensor)
        self._block_size = max(1, MAX_FP32_LOGITS_ON_CPU // len(weight)) if is_cached else self._chunk_size

    def score(self, states: Tensor, labels: Tensor, with_argmax: bool) -> tuple[Tensor, Tensor | None]:
        """Returns each label's log-probability, and if asked, whether the label has the highest logit."""
        log_probs = states.new_empty(len(labels), dtype=torch.float32)
        is_argmax = torch.empty_like(labels, dtype=torch.bool) if with_argmax else None
        for chunk in _slices(len(labels), self._chunk_size):
            logits = functional.linear(states[chunk].to(self._dtype), self._weight, self._bias)
            for rows in _slices(len(logits), self._block_size):
                block, targets = self._apply_transform(logits[rows]), labels[chunk][rows]
                log_probs[chunk][rows] = block.log_softmax(-1).gather(1, targets[:, None])[:, 0]
                if is_argmax is not None:
                    is_argmax[chunk][rows] = block.argmax(-1) == targets
            del logits, block  # before the next chunk's are allocated
        return log_probs, is_argmax

    def differentiate(
        self, states: Tensor, labels: Tensor, weights: Tensor, needs_grad: tuple[bool, ...]
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """Returns the labels' log-probabilities, and the gradients of the weighted sum of their cross-entropies.

        The gradients are those of the states, the weight and the bias, with None where `needs_grad` is False.
        """
        log_probs = states.new_empty(len(labels), dtype=torch.float32)
        grad_states = torch.empty_like(states) if needs_grad[0] else None
        grad_weight = None
        grad_bias = states.new_zeros(len(self._weight), dtype=torch.float32) if needs_grad[2] else None
        # Adding a chunk's part to the weight's gradient takes as long for few tokens as for many.
        chunk_size = max(self._chunk_size, self._weight.shape[1]) if needs_grad[1] else self._chunk_size
        for chunk in _slices(len(labels), chunk_size):
            inputs = states[chunk].to(self._dtype)
            grad = functional.linear(inputs, self._weight, self._bias)
            for rows in _slices(len(grad), self._block_size):
                log_probs[chunk][rows] = self._replace_by_grad(grad[rows], labels[chunk][rows], weights[chunk][rows])
            if grad_states is not None:
                grad_states[chunk] = grad @ self._weight
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            if needs_grad[1] and grad_weight is None:
                grad_weight = grad.T @ inputs
            elif grad_weight is not None:
                grad_weight = grad_weight.float()
                grad_weight += grad.T @ inputs
            del grad  # before the next chunk's is allocated
        if needs_grad[1] and grad_weight is None:  # a rank without labels still takes part in reducing the gradient
            grad_weight = torch.zeros_like(self._weight)
        return log_probs, (grad_states, grad_weight, grad_bias)

    def _replace_by_grad(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Overwrites the logits with the gradient of their weighted losses, and returns the log-probabilities."""
        cap, index = self._transform.soft_cap, labels[:, None]
        transformed = self._apply_transform(logits)
        grad = transformed.log_softmax(-1)
        log_probs = grad.gather(1, index)
        grad.exp_().scatter_(1, index, log_probs.expm1())
        if cap:
            grad.addcmul_(grad, transformed.square_(), value=-(cap**-2))  # the slope of tanh is 1 - tanh^2
        torch.mul(grad, weights[:, None] * self._transform.scale, out=logits)
        return log_probs[:, 0]

    def _apply_transform(self, logits: Tensor) -> Tensor:
        """Returns the transformed logits in fp32. Logits that are in fp32 already are overwritten."""
        logits, transform = logits.float(), self._transform
        if transform.bias is not None:
            logits += transform.bias
        if transform.scale != 1:
            logits *= transform.scale
        return logits.div_(transform.soft_cap).tanh_().mul_(transform.soft_cap) if transform.soft_cap else logits


def _get_compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast else weight.dtype


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]
