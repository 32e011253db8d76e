"""The three `loss_type`s, summed, for a choice among tags and for yes-or-no decisions."""

import torch
from torch import Tensor
from torch.nn import functional

from workflow_lib.tasks.ner import LossType

FOCAL_GAMMA = 2
LABEL_SMOOTHING = 0.1


def multiclass_loss(logits: Tensor, targets: Tensor, loss_type: LossType) -> Tensor:
    losses = functional.cross_entropy(
        logits, targets, reduction="none", label_smoothing=LABEL_SMOOTHING * (loss_type == "lsr")
    )
    if loss_type == "focal":
        losses = losses * (-torch.expm1(-losses)) ** FOCAL_GAMMA
    return losses.sum()


def binary_loss(logits: Tensor, targets: Tensor, loss_type: LossType) -> Tensor:
    no_or_yes = functional.pad(logits.reshape(-1, 1), (1, 0))
    return multiclass_loss(no_or_yes, targets.flatten().long(), loss_type)
