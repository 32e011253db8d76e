"""What the engines made of torch's own parts share: the step, loss scaling and the state."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.training import optimizer as optim
from workflow_lib.training.engines.interface import (
    Engine,
    EngineSetup,
    LoadFn,
    PhaseCallback,
    StateDict,
    StepResult,
    evaluate_batches,
)
from workflow_lib.training.loss_scale import DynamicLossScaler


class TorchEngine(Engine):
    def __init__(self, setup: EngineSetup, wrapped_model: nn.Module, dp_size: int) -> None:
        """`runner` is `setup.model`, or a wrapper of it, that averages gradients over `data_ranks`."""
        self._setup = setup
        self._wrapped_model = wrapped_model
        self._dp_size = dp_size
        self._named_params = dict(setup.model.net.named_parameters())
        self._trainable_params = {name: weight for name, weight in self._named_params.items() if weight.requires_grad}
        self._optimizer = optim.build_adamw(optim.build_param_groups(setup.model.net, setup.training), setup.training)
        self._scaler = DynamicLossScaler(enabled=setup.precision == "fp16")
        for weight in self._trainable_params.values():
            self._optimizer.state[weight] = optim.init_adam_state(weight, torch.zeros((), device=weight.device))

    def autocast(self) -> AbstractContextManager[Any]:
        """Around a forward pass."""
        return nullcontext()

    def no_sync(self) -> AbstractContextManager[Any]:
        """Around every micro-batch but the last."""
        return nullcontext()

    def compute_grad_norm(self, gradients: list[torch.Tensor]) -> float:
        return float(nn.utils.get_total_norm(gradients))

    def train_step(self, step: Step, learning_rate: float, on_phase: PhaseCallback) -> StepResult:
        total = torch.zeros((), device=self._setup.world.device)
        scale = self._scaler.scale
        for index, batch in enumerate(step):
            with self.no_sync() if index + 1 < len(step) else nullcontext():
                on_phase("forward", index)
                with self.autocast():
                    loss = self._wrapped_model(batch).loss
                on_phase("backward", index)
                (loss * (scale * self._dp_size / step.targets)).backward()
            total += loss.detach()

        on_phase("update", 0)
        gradients = optim.materialize_grads(self._trainable_params.values())
        norm = self.compute_grad_norm(gradients) / scale
        skipped = self._scaler.update(overflowed=not math.isfinite(norm))
        if not skipped:
            optim.scale_grads_(gradients, optim.compute_clip_coef(norm, self._setup.training.max_grad_norm) / scale)
            optim.set_learning_rate(self._optimizer, learning_rate)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return StepResult(float(total), None if skipped else norm)

    def evaluate(self, batches: Sequence[Batch]) -> list[TaskOutput]:
        with self.autocast():
            return evaluate_batches(self._setup.model, batches)

    def state_dict(self, with_optimizer: bool, trainable_only: bool) -> StateDict:
        """The live tensors, so that reading into them restores the training."""
        state = {
            optim.weight_key(name): weight.detach()
            for name, weight in optim.filter_parameters(self._named_params, trainable_only).items()
        }
        if with_optimizer:
            for name, weight in self._trainable_params.items():
                state |= {optim.moment_key(name, m): self._optimizer.state[weight][m] for m in optim.ADAM_MOMENTS}
            updates = next(iter(self._optimizer.state.values()))["step"]
            state |= optim.OptimizerCounters(int(updates), *self._scaler.state).to_tensors()
        return state

    def load_state(self, load_fn: LoadFn, with_optimizer: bool, trainable_only: bool) -> None:
        load_fn(state := self.state_dict(with_optimizer, trainable_only))
        if with_optimizer:
            counters = optim.OptimizerCounters.from_tensors(state)
            self._scaler.load_state(counters.loss_scale, counters.steps_at_scale)
            for entry in self._optimizer.state.values():
                entry["step"].fill_(counters.updates)
