"""Computes the sigmoid, IPO, SimPO and ORPO losses of preference pairs from their replies' log-probabilities.

A tensor with two columns has a row for each pair: the chosen reply's value, and then the rejected reply's. A pair's
loss depends on no other pair, so it does not matter how a step is split into micro-batches and ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from workflow_lib.tasks.dpo import DpoSettings


class PairLosses(NamedTuple):
    """Holds each pair's loss, and the two-column values that are logged with it, as TRL defines them."""

    losses: Tensor
    rewards: Tensor
    """`beta` times the gain of `log_probs` over the reference model, or times `log_probs` if the loss has none."""
    log_probs: Tensor
    """A reply's log-probability: the sum over its tokens if the loss has a reference model, and otherwise the mean."""


def compute_pair_losses(settings: DpoSettings, log_probs: Tensor, reference: Tensor, lengths: Tensor) -> PairLosses:
    """Returns the loss that `settings` names, for each pair.

    `log_probs` and `reference` are each reply's summed log-probability under the model and the reference model, and
    `lengths` is its number of tokens. SimPO and ORPO do not read `reference`.
    """
    if settings.needs_baseline:
        rewards = settings.beta * (log_probs - reference)
    else:
        log_probs = log_probs / lengths
        rewards = settings.beta * log_probs
    match settings.loss:
        case "sigmoid" | "simpo":
            margins, smoothing = chosen_minus_rejected(rewards) - (settings.simpo_gamma or 0), settings.label_smoothing
            losses = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        case "ipo":  # the paper's formula has no lengths, but its experiments divided by them, and so does TRL
            losses = (chosen_minus_rejected((log_probs - reference) / lengths) - 1 / (2 * settings.beta)) ** 2
        case "orpo":  # TRL averages the first term over a micro-batch's tokens, which would depend on the split
            losses = -log_probs[:, 0] - settings.beta * logsigmoid(chosen_minus_rejected(_log_odds(log_probs)))
    return PairLosses(losses, rewards, log_probs)


def chosen_minus_rejected(values: Tensor) -> Tensor:
    """Returns each pair's first column minus its second."""
    return values[:, 0] - values[:, 1]


def _log_odds(log_probs: Tensor) -> Tensor:
    # The probability of a memorised reply rounds to 1, whose odds are infinite.
    log_probs = log_probs.clamp(max=-torch.finfo(log_probs.dtype).eps)
    return log_probs - torch.log(-torch.expm1(log_probs))
