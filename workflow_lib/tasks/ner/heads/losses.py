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
    smoothing = LABEL_SMOOTHING if loss_type == "lsr" else 0.0
    losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    if loss_type == "focal":
        losses = losses * (-torch.expm1(-losses)) ** FOCAL_GAMMA
    return losses.sum()


def binary_loss(logits: Tensor, targets: Tensor, loss_type: LossType) -> Tensor:
    """Returns the summed loss of independent yes-or-no logits against boolean targets of the same shape."""
    no_or_yes = functional.pad(logits.reshape(-1, 1), (1, 0))
    return multiclass_loss(no_or_yes, targets.flatten().long(), loss_type)
