"""Pipeline parallelism, on DeepSpeed's one-forward-one-backward schedule."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from deepspeed.pipe import PipelineModule
from torch import Tensor, nn

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.models.hollow import allocate
from workflow_lib.models.pipeline_stage import StageEnded, keep_stage
from workflow_lib.tasks.learner import Output, TaskModel
from workflow_lib.training.engines.deepspeed.engine import DeepSpeedEngine
from workflow_lib.training.engines.interface import Enter


class _Stage(nn.Module):
    """Every stage loads its share of the step itself, so only activations travel between them."""

    def __init__(self, model: TaskModel, stage: int, stages: int) -> None:
        super().__init__()
        keep_stage(model.net, stage, stages, lambda: self._incoming)
        self.model = model
        self.spares = nn.ParameterList()
        self.outputs: list[Output] = []

    def begin(self, batches: Sequence[Batch], loss_factor: float, enter: Enter) -> None:
        self._batches, self._loss_factor, self._enter = enumerate(batches), loss_factor, enter
        enter("pipeline", 0)
        self.outputs = []

    def forward(self, incoming: Tensor) -> Tensor:
        index, batch = next(self._batches)
        self._enter("forward", index)
        self._incoming = incoming
        try:
            output: Output = self.model(batch)
        except StageEnded as ended:
            activations = ended.activations.contiguous()
        else:
            self.outputs.append(Output(output.loss.detach(), output.scores))
            activations = output.loss * self._loss_factor
        self._enter("pipeline", index)
        return activations


class PipelineEngine(DeepSpeedEngine):
    def _module(self, config: dict[str, Any]) -> nn.Module:
        world, stages = self._setup.world, self._settings.pipeline_parallel_size
        stage = world.rank // self._settings.data_ranks
        self._stage = _Stage(self._setup.model, stage, stages)
        allocate(self._stage, world.device)
        # ZeRO sums each parameter group's norm over the stages, and hangs unless all have as many groups.
        own = len(super()._parameter_groups())
        lacking = world.broadcast(max(world.gather(own), default=0)) - own
        self._stage.spares.extend(nn.Parameter(torch.zeros(1, device=world.device)) for _ in range(lacking))
        layers = [self._stage if number == stage else nn.Identity() for number in range(stages)]
        module: nn.Module = PipelineModule(layers, stages, partition_method="uniform", dynamic_shape=True)
        return module

    def _parameter_groups(self) -> list[dict[str, Any]]:
        spares = [{"params": [spare], "weight_decay": 0.0, "rate_factor": 1.0} for spare in self._stage.spares]
        return [*super()._parameter_groups(), *spares]

    def _run(self, step: Step, enter: Enter) -> float:
        # DeepSpeed divides the loss by the number of micro-batches, and averages over data-parallel ranks.
        everyones_batches = len(step) * self._settings.data_ranks
        self._engine.set_train_batch_size(everyones_batches)
        self._stage.begin(step.micro_batches, everyones_batches / step.targets, enter)
        self._engine.train_batch(_placeholders())
        return sum(float(output.loss) for output in self._stage.outputs)

    def evaluate(self, batches: Sequence[Batch]) -> list[Output]:
        self._stage.begin(batches, 1.0, lambda phase, index: None)
        self._engine.eval_batch(_placeholders(), reduce_output=None, compute_loss=False, num_micro_batches=len(batches))
        return self._stage.outputs


def _placeholders() -> Iterator[tuple[Tensor, Tensor]]:
    return repeat((torch.zeros(1, dtype=torch.int64),) * 2)
