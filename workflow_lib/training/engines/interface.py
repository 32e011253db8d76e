"""Defines `Engine`, which is all that the train loop knows of DDP, FSDP2 and DeepSpeed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.models.compilation import run_uncompiled
from workflow_lib.models.weight_sources import WeightSource
from workflow_lib.tasks.learner import TaskModel, TaskOutput
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.phase_tracker import Phase
from workflow_lib.training.settings import Precision, TrainingSettings

StateDict = dict[str, Tensor]
"""Maps checkpoint keys, such as `model.<parameter>`, to tensors."""
LoadFn = Callable[[StateDict], None]
"""A function that fills the given tensors in place from a checkpoint."""
PhaseCallback = Callable[[Phase, int], None]
"""An engine calls this at the start of each phase, with the micro-batch's index, to seed dropout and show progress."""


@dataclass(frozen=True)
class EngineSetup:
    """Holds what an engine is built from."""

    model: TaskModel
    """The model on the meta device. The engine allocates this rank's part, and `load_weights` fills it."""
    training: TrainingSettings
    precision: Precision
    world: DistributedContext
    """This process's device and rank, and its collectives."""
    probe_batch: Batch | None = None
    """A micro-batch on the device that uses the same parameters as every other, or None if that is not known."""


class StepResult(NamedTuple):
    """Holds one rank's result of an optimizer step, as scalar tensors. Reading one makes the host wait for a GPU."""

    sums: dict[str, Tensor]
    """The `loss`, and any other values that the task logs, each summed over this rank's samples.

    It is empty on a pipeline's stages before the last.
    """
    grad_norm: Tensor
    """The whole model's gradient norm before clipping."""
    skipped: Tensor
    """Whether fp16 overflowed, so that the step changed nothing."""


def sum_outputs(outputs: Sequence[TaskOutput]) -> dict[str, Tensor]:
    """Returns the `sums` of a `StepResult`, from the outputs of a rank's micro-batches."""
    values = [{"loss": output.loss, **(output.logged_sums or {})} for output in outputs]
    return {name: torch.stack([batch[name] for batch in values]).sum() for name in (values[0] if values else ())}


class Engine(ABC):
    """Trains, evaluates, saves and loads a model across ranks. Every rank must make the same calls."""

    @abstractmethod
    def train_step(self, step: Step, learning_rate: float, on_phase: PhaseCallback) -> StepResult:
        """Makes one optimizer step on the loss that is summed over all ranks and divided by `step.targets`.

        `step` has this rank's micro-batches, and `step.targets` is the number of loss terms on all ranks together.
        """

    @abstractmethod
    def evaluate(self, batches: Sequence[Batch]) -> list[TaskOutput]:
        """Returns each batch's output, without dropout or gradients. Pipeline stages before the last return none."""

    @abstractmethod
    def load_weights(self, sources: Mapping[str, WeightSource]) -> None:
        """Sets each parameter that has a source under its name. This rank reads only the part that it holds."""

    @abstractmethod
    def state_dict(self, names: Collection[str], with_optimizer: bool, copy: bool = False) -> StateDict:
        """Returns the named parameters by checkpoint key. Together, the ranks return each, whole or as a DTensor.

        `with_optimizer` adds Adam's moments, and the counters of the optimizer and the loss scale. With `copy`, the
        tensors are in the host's memory, and later steps do not change them.
        """

    @abstractmethod
    def load_state(self, load_fn: LoadFn, names: Collection[str]) -> None:
        """Restores the named parameters and the optimizer's state, by passing `load_fn` the tensors to fill."""

    @staticmethod
    def _evaluate_with(model: torch.nn.Module, batches: Sequence[Batch]) -> list[TaskOutput]:
        model.eval()
        with torch.no_grad(), run_uncompiled():
            outputs = [model(batch) for batch in batches]
        model.train()
        return outputs
