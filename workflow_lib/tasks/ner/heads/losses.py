"""Implements the three values of `task.loss_type`, for a choice among tags and for yes-or-no decisions."""

import torch
from torch import Tensor
from torch.nn import functional

from workflow_lib.tasks.ner import LossType

FOCAL_GAMMA = 2
"""The exponent with which the focal loss (`focal`) discounts easy targets."""
LABEL_SMOOTHING = 0.1
"""The probability that label smoothing (`lsr`) spreads over all classes."""


def multiclass_loss(logits: Tensor, targets: Tensor, loss_type: LossType) -> Tensor:
    """Returns the summed loss of `(rows, classes)` logits against each row's class index."""
    return _compute_row_losses(logits, targets, loss_type).sum()


def partial_label_loss(logits: Tensor, allowed: Tensor, loss_type: LossType) -> Tensor:
    """Returns the summed loss of `(rows, classes)` logits, for which any of a row's `allowed` classes is right.

    It equals `multiclass_loss` on a row that allows one class, and is 0 on a row that allows all.
    """
    log_probs = logits.log_softmax(-1)
    losses = -log_probs.masked_fill(~allowed, -torch.inf).logsumexp(-1)
    if loss_type == "lsr":
        losses = torch.lerp(losses, -log_probs.mean(-1), LABEL_SMOOTHING)
    return _apply_focus(losses, loss_type).masked_fill(allowed.all(-1), 0).sum()


def binary_loss(logits: Tensor, targets: Tensor, loss_type: LossType, mask: Tensor | None = None) -> Tensor:
    """Returns the summed loss of independent yes-or-no logits against boolean targets of the same shape.

    `mask` broadcasts to that shape, and is False for the logits that do not count.
    """
    no_or_yes = functional.pad(logits.reshape(-1, 1), (1, 0))
    losses = _compute_row_losses(no_or_yes, targets.flatten().long(), loss_type).view(logits.shape)
    return (losses if mask is None else losses.masked_fill(~mask, 0)).sum()


def _compute_row_losses(logits: Tensor, targets: Tensor, loss_type: LossType) -> Tensor:
    smoothing = LABEL_SMOOTHING if loss_type == "lsr" else 0.0
    losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    return _apply_focus(losses, loss_type)


def _apply_focus(losses: Tensor, loss_type: LossType) -> Tensor:
    return losses * (-torch.expm1(-losses)) ** FOCAL_GAMMA if loss_type == "focal" else losses
