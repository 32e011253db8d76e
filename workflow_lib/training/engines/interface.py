"""All that the loop knows of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.tasks.learner import TaskModel, TaskOutput
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.phase_tracker import Phase
from workflow_lib.training.settings import Precision, TrainingSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

StateDict = dict[str, Tensor]
LoadFn = Callable[[StateDict], None]
"""Fills the tensors that it is given from a checkpoint."""
PhaseCallback = Callable[[Phase, int], None]
"""To be called with each phase and its micro-batch. It seeds dropout, and feeds the watchdog."""


@dataclass(frozen=True)
class EngineSetup:
    model: TaskModel
    """On the meta device. The engine allocates this rank's part, and `restore` fills it."""
    training: TrainingSettings
    precision: Precision
    world: DistributedContext


class StepResult(NamedTuple):
    loss: float
    """Summed over this rank's share of the step."""
    grad_norm: float | None
    """Of the whole model's gradient, before clipping. None where fp16 overflowed, and the step was skipped."""


class Engine(ABC):
    @abstractmethod
    def train_step(self, step: Step, learning_rate: float, on_phase: PhaseCallback) -> StepResult:
        """Follows the gradient of all ranks' summed loss, divided by `step.targets`."""

    @abstractmethod
    def evaluate(self, batches: Sequence[Batch]) -> list[TaskOutput]:
        """Without dropout or gradients. Empty on a pipeline stage other than the last."""

    @abstractmethod
    def state_dict(self, with_optimizer: bool, trainable_only: bool) -> StateDict:
        """In fp32, by parameter name. Between them the ranks give every tensor, whole or as DTensors."""

    @abstractmethod
    def load_state(self, load_fn: LoadFn, with_optimizer: bool, trainable_only: bool) -> None: ...


def evaluate_batches(model: torch.nn.Module, batches: Sequence[Batch]) -> list[TaskOutput]:
    model.eval()
    with torch.no_grad():
        outputs = [model(batch) for batch in batches]
    model.train()
    return outputs
