"""Implements pipeline parallelism on DeepSpeed's one-forward-one-backward schedule."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from deepspeed.pipe import PipelineModule
from torch import Tensor, nn

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.models.pipeline_stage import StageBoundaryReached, prune_to_stage
from workflow_lib.tasks.learner import TaskModel, TaskOutput
from workflow_lib.training.engines.deepspeed.engine import DeepSpeedEngine
from workflow_lib.training.engines.interface import PhaseCallback

_DUMMY_BATCHES = repeat((torch.zeros(1, dtype=torch.int64),) * 2)
"""DeepSpeed insists on an iterator of inputs and labels, though each stage takes its batches from elsewhere."""


class _PipelineStage(nn.Module):
    """Runs one stage's layers. Every stage loads the step's batches itself, so only activations travel between them."""

    def __init__(self, model: TaskModel, stage: int, stages: int) -> None:
        super().__init__()
        prune_to_stage(model.net, stage, stages, lambda: self._incoming)
        self.model = model
        self.spares = nn.ParameterList()
        """Dummy parameters, each in a group of its own, that give every stage as many parameter groups."""
        self.outputs: list[TaskOutput] = []
        """The detached output of each batch since `set_microbatches`. Only the last stage has any."""

    def set_microbatches(self, batches: Sequence[Batch], loss_factor: float, on_phase: PhaseCallback) -> None:
        """Queues the batches for the next forward passes. The last stage multiplies each loss by `loss_factor`."""
        self._batches, self._loss_factor, self._on_phase = enumerate(batches), loss_factor, on_phase
        on_phase("pipeline", 0)
        self.outputs = []

    def forward(self, incoming: Tensor) -> Tensor:
        """Returns the activations for the next stage, or on the last stage, the scaled loss."""
        index, batch = next(self._batches)
        self._on_phase("forward", index)
        self._incoming = incoming
        try:
            output: TaskOutput = self.model(batch)
        except StageBoundaryReached as boundary:
            activations = boundary.activations.contiguous()
        else:
            self.outputs.append(output._replace(loss=output.loss.detach()))
            activations = output.loss * self._loss_factor
        self._on_phase("pipeline", index)
        return activations


class PipelineEngine(DeepSpeedEngine):
    """Splits the model's layers into `pipeline_parallel_size` stages, and runs this rank's stage."""

    def _build_module(self, config: dict[str, Any]) -> nn.Module:
        world, stages = self._setup.world, self._settings.pipeline_parallel_size
        stage = world.rank // self._settings.dp_size
        self._stage = _PipelineStage(self._setup.model, stage, stages)
        self._allocate(self._stage, world.device)
        # ZeRO sums each parameter group's norm over the stages, and hangs unless all have as many groups.
        num_groups = len(super()._build_param_groups())
        missing = world.broadcast(max(world.gather(num_groups), default=0)) - num_groups
        self._stage.spares.extend(nn.Parameter(torch.zeros(1, device=world.device)) for _ in range(missing))
        layers = [self._stage if index == stage else nn.Identity() for index in range(stages)]
        module: nn.Module = PipelineModule(layers, stages, partition_method="uniform", dynamic_shape=True)
        return module

    def _build_param_groups(self) -> list[dict[str, Any]]:
        spares = [{"params": [spare], "weight_decay": 0.0, "rate_factor": 1.0} for spare in self._stage.spares]
        return [*super()._build_param_groups(), *spares]

    def _forward_backward_step(self, step: Step, on_phase: PhaseCallback) -> list[TaskOutput]:
        # DeepSpeed divides the loss by the number of micro-batches, and averages over data-parallel ranks.
        total_batches = len(step) * self._settings.dp_size
        self._engine.set_train_batch_size(total_batches)
        self._stage.set_microbatches(step.micro_batches, total_batches / step.targets, on_phase)
        self._engine.train_batch(_DUMMY_BATCHES)
        return self._stage.outputs

    def evaluate(self, batches: Sequence[Batch]) -> list[TaskOutput]:
        """Returns each batch's output on the last stage, and an empty list on the other stages."""
        self._stage.set_microbatches(batches, 1.0, lambda phase, index: None)
        self._engine.eval_batch(_DUMMY_BATCHES, reduce_output=None, compute_loss=False, num_micro_batches=len(batches))
        return self._stage.outputs
