"""All that the loop knows of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workflow_lib.batching.generator import Step
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.pulse import Phase
from workflow_lib.training.settings import Precision, TrainingSettings
from workflow_lib.training.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Tensors = dict[str, Tensor]
Enter = Callable[[Phase, int], None]
"""To be called with each phase and its micro-batch. It seeds dropout, and feeds the watchdog."""


@dataclass(frozen=True)
class Setup:
    build_model: Callable[[], TaskModel]
    training: TrainingSettings
    precision: Precision
    world: World


class Update(NamedTuple):
    loss: float
    """This rank's part of the step's summed loss."""
    grad_norm: float
    """Of the whole model's gradient, before clipping."""


class Engine(ABC):
    @abstractmethod
    def train_step(self, step: Step, learning_rate: float, enter: Enter) -> Update:
        """Follows the gradient of all ranks' summed loss, divided by `step.targets`."""

    @abstractmethod
    def state(self) -> Tensors:
        """fp32 weights and Adam's state, by parameter name. A rank's part of a tensor is a DTensor."""

    @abstractmethod
    def restore(self, read: Callable[[Tensors], None]) -> None:
        """`read` fills the tensors that it is given from the checkpoint."""


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")
