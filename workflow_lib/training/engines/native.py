"""What the engines made of torch's own parts share: the step, loss scaling and the state."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.tasks.learner import Output
from workflow_lib.training import optimizer as optim
from workflow_lib.training.engines.interface import Engine, Enter, Read, Setup, Tensors, Update, evaluate_with
from workflow_lib.training.loss_scale import LossScale


class NativeEngine(Engine):
    def __init__(self, setup: Setup, runner: nn.Module, data_ranks: int) -> None:
        """`runner` is `setup.model`, or a wrapper of it, that averages gradients over `data_ranks`."""
        self._setup = setup
        self._runner = runner
        self._data_ranks = data_ranks
        self._named = dict(setup.model.net.named_parameters())
        self._trained = {name: weight for name, weight in self._named.items() if weight.requires_grad}
        self._optimizer = optim.torch_adamw(optim.parameter_groups(setup.model.net, setup.training), setup.training)
        self._scale = LossScale(enabled=setup.precision == "fp16")
        for weight in self._trained.values():
            self._optimizer.state[weight] = optim.fresh_state(weight, torch.zeros((), device=weight.device))

    def computing(self) -> AbstractContextManager[Any]:
        """Around a forward pass."""
        return nullcontext()

    def accumulating(self) -> AbstractContextManager[Any]:
        """Around every micro-batch but the last."""
        return nullcontext()

    def gradient_norm(self, gradients: list[torch.Tensor]) -> float:
        return float(nn.utils.get_total_norm(gradients))

    def train_step(self, step: Step, learning_rate: float, enter: Enter) -> Update:
        total = torch.zeros((), device=self._setup.world.device)
        scale = self._scale.value
        for index, batch in enumerate(step):
            with self.accumulating() if index + 1 < len(step) else nullcontext():
                enter("forward", index)
                with self.computing():
                    loss = self._runner(batch).loss
                enter("backward", index)
                (loss * (scale * self._data_ranks / step.targets)).backward()
            total += loss.detach()

        enter("update", 0)
        gradients = optim.gradients_of(self._trained.values())
        norm = self.gradient_norm(gradients) / scale
        skipped = self._scale.update(overflowed=not math.isfinite(norm))
        if not skipped:
            optim.multiply(gradients, optim.clip_factor(norm, self._setup.training.max_grad_norm) / scale)
            optim.set_learning_rate(self._optimizer, learning_rate)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return Update(float(total), None if skipped else norm)

    def evaluate(self, batches: Sequence[Batch]) -> list[Output]:
        with self.computing():
            return evaluate_with(self._setup.model, batches)

    def state(self, with_optimizer: bool, trained_only: bool) -> Tensors:
        """The live tensors, so that reading into them restores the training."""
        state = {
            optim.weight_key(name): weight.detach()
            for name, weight in optim.chosen_parameters(self._named, trained_only).items()
        }
        if with_optimizer:
            for name, weight in self._trained.items():
                state |= {optim.moment_key(name, m): self._optimizer.state[weight][m] for m in optim.MOMENTS}
            updates = next(iter(self._optimizer.state.values()))["step"]
            state |= optim.Counters(int(updates), *self._scale.state).to_tensors()
        return state

    def restore(self, read: Read, with_optimizer: bool, trained_only: bool) -> None:
        read(state := self.state(with_optimizer, trained_only))
        if with_optimizer:
            counters = optim.Counters.from_tensors(state)
            self._scale.restore(counters.loss_scale, counters.steps_at_scale)
            for entry in self._optimizer.state.values():
                entry["step"].fill_(counters.updates)
