"""torch's DistributedDataParallel."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from workflow_lib.batching.generator import Step
from workflow_lib.training import optimizer as optim
from workflow_lib.training.engines.interface import Engine, Enter, Setup, Tensors, Update, autocast


class DdpEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        model = setup.build_model().to(setup.world.device)
        self._named = list(model.net.named_parameters())
        groups = optim.parameter_groups(self._named, optim.spared_from_decay(model.net), setup.training)
        self._optimizer = optim.torch_adamw(groups, setup.training)
        optim.allocate_state(self._optimizer)
        # Looking for unused parameters also keeps DDP from rebuilding its buckets after the first step,
        # which would change the order of sums, and so the bits, in the step after a resume.
        self._model: nn.Module = (
            DistributedDataParallel(model, find_unused_parameters=True) if setup.world.size > 1 else model
        )

    def train_step(self, step: Step, learning_rate: float, enter: Enter) -> Update:
        world = self._setup.world
        total = torch.zeros((), device=world.device)
        for index, batch in enumerate(step):
            keep_local = isinstance(self._model, DistributedDataParallel) and index + 1 < len(step)
            with self._model.no_sync() if keep_local else nullcontext():
                enter("forward", index)
                with autocast(world.device, self._setup.precision):
                    loss = self._model(batch).loss
                enter("backward", index)
                (loss * (world.size / step.targets)).backward()  # DDP averages over ranks
            total += loss.detach()

        enter("update", 0)
        weights = [weight for _, weight in self._named if weight.requires_grad]
        norm = nn.utils.clip_grad_norm_(weights, self._setup.training.max_grad_norm or float("inf"))
        optim.set_learning_rate(self._optimizer, learning_rate)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Update(float(total), float(norm))

    def state(self) -> Tensors:
        return optim.named_state(self._named, self._optimizer)

    def restore(self, read: Callable[[Tensors], None]) -> None:
        read(state := self.state())
        optim.set_updates(self._optimizer, state[optim.UPDATES])
