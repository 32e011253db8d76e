"""The three `loss_type`s, summed, for a choice among tags and for yes-or-no decisions."""

import torch
from torch import Tensor
from torch.nn import functional

from workflow_lib.tasks.ner import LossType

FOCAL_POWER = 2
SMOOTHING = 0.1


def choice_loss(logits: Tensor, targets: Tensor, kind: LossType) -> Tensor:
    losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=SMOOTHING * (kind == "lsr"))
    if kind == "focal":
        losses = losses * (-torch.expm1(-losses)) ** FOCAL_POWER
    return losses.sum()


def decision_loss(logits: Tensor, targets: Tensor, kind: LossType) -> Tensor:
    no_or_yes = functional.pad(logits.reshape(-1, 1), (1, 0))
    return choice_loss(no_or_yes, targets.flatten().long(), kind)
