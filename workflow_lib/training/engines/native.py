"""Implements the step, loss scaling and state dict for the engines that use only torch: DDP and FSDP2."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.models.weight_sources import WeightSource
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.training import optimizer as optim
from workflow_lib.training.engines.interface import (
    Engine,
    EngineSetup,
    LoadFn,
    PhaseCallback,
    StateDict,
    StepResult,
    sum_outputs,
)
from workflow_lib.training.loss_scale import DynamicLossScaler


class TorchEngine(Engine):
    """Trains with torch's AdamW. A subclass wraps or shards the model, and may override the three hooks below."""

    def __init__(self, setup: EngineSetup, wrapped_model: nn.Module, dp_size: int, replica: tuple[int, int]) -> None:
        """`wrapped_model` is `setup.model` or a wrapper of it, and averages the gradients over `dp_size` ranks.

        `replica` is this rank's index among the ranks that hold the same weights, and the number of those ranks.
        """
        self._replica, self._num_replicas = replica
        self._setup = setup
        self._wrapped_model = wrapped_model
        self._dp_size = dp_size
        self._named_params = dict(setup.model.net.named_parameters())
        self._trainable_params = optim.get_trainable_parameters(setup.model.net)
        self._optimizer = optim.build_adamw(optim.build_param_groups(setup.model.net, setup.training), setup.training)
        self._scaler = DynamicLossScaler(setup.precision == "fp16", like=torch.zeros((), device=setup.world.device))
        for param in self._trainable_params.values():
            self._optimizer.state[param] = optim.init_adam_state(param, torch.zeros((), device=param.device))

    def autocast(self) -> AbstractContextManager[Any]:
        """Returns the context in which each forward pass runs."""
        return nullcontext()

    def no_sync(self) -> AbstractContextManager[Any]:
        """Returns the context for every micro-batch but a step's last, in which gradients need not be reduced."""
        return nullcontext()

    def compute_grad_norm(self, grads: list[torch.Tensor]) -> torch.Tensor:
        """Returns the L2 norm of the whole model's gradient."""
        return nn.utils.get_total_norm(grads)

    def train_step(self, step: Step, learning_rate: float, on_phase: PhaseCallback) -> StepResult:
        """Makes one optimizer step. Nothing is read from the device, so the host can queue the next step at once.

        The loss is divided by `step.targets`, the number of loss terms on all ranks together.
        """
        outputs, scale = [], self._scaler.scale
        loss_factor = scale * (self._dp_size / step.targets)
        for index, batch in enumerate(step):
            with self.no_sync() if index + 1 < len(step) else nullcontext():
                on_phase("forward", index)
                with self.autocast():
                    output = self._wrapped_model(batch)
                on_phase("backward", index)
                (output.loss * loss_factor).backward()
            outputs.append(output.detach())

        on_phase("update", 0)
        grads = optim.materialize_grads(self._trainable_params.values())
        norm = self.compute_grad_norm(grads) / scale
        overflowed, grad_scale = (
            ~norm.isfinite(),
            scale * optim.compute_grad_scale(norm, self._setup.training.max_grad_norm),
        )
        # As under torch's GradScaler, the fused optimizer divides the gradients as it reads them, or else does nothing.
        for name, value in (("grad_scale", grad_scale), ("found_inf", overflowed.float())):
            setattr(self._optimizer, name, value.to(grads[0].device))
        optim.set_learning_rate(self._optimizer, learning_rate)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return StepResult(sum_outputs(outputs), norm, self._scaler.update(overflowed))

    def warm_up(self, batch: Batch) -> None:
        """Runs a forward and a backward pass, and drops the gradients."""
        with self.autocast():
            output = self._wrapped_model(batch)
        output.loss.backward()
        self._optimizer.zero_grad()

    def evaluate(self, batches: Sequence[Batch]) -> list[TaskOutput]:
        """Returns each batch's output, computed under `autocast` and without dropout or gradients."""
        with self.autocast():
            return self._evaluate_with(self._setup.model, batches)

    @torch.no_grad()
    def load_weights(self, sources: Mapping[str, WeightSource]) -> None:
        """Reads each whole parameter from its source, or of a sharded one only the local shard."""
        for name, source in sources.items():
            if isinstance(param := self._named_params[name], DTensor):
                (shard,) = param.__create_chunk_list__()  # type: ignore[no-untyped-call]
                param.to_local().copy_(source.read_shard(shard.offsets, shard.sizes).view_as(param.to_local()))
            else:
                param.copy_(source.read(...))

    def state_dict(self, names: Collection[str], with_optimizer: bool, copy: bool = False) -> StateDict:
        """Returns this rank's part of a checkpoint. Each tensor goes to the replica that has been given the least."""
        state, numel_by_replica = {}, [0] * self._num_replicas
        for key, tensor in self._get_live_state(names, with_optimizer).items():
            owner = numel_by_replica.index(min(numel_by_replica))
            numel_by_replica[owner] += tensor.numel()
            if owner == self._replica:
                state[key] = tensor.to("cpu", copy=True) if copy else tensor
        return state

    def _get_live_state(self, names: Collection[str], with_optimizer: bool) -> StateDict:
        """Returns the live tensors, not copies, so that loading into them restores the training."""
        state = {optim.weight_key(name): param.detach() for name, param in self._named_params.items() if name in names}
        if with_optimizer:
            for name, param in self._trainable_params.items():
                state |= {optim.moment_key(name, m): self._optimizer.state[param][m] for m in optim.ADAM_MOMENTS}
            updates = next(iter(self._optimizer.state.values()))["step"]
            state |= optim.OptimizerCounters(int(updates), *self._scaler.state).to_tensors()
        return state

    def load_state(self, load_fn: LoadFn, names: Collection[str]) -> None:
        """Has `load_fn` fill the live tensors, and restores Adam's step and the loss scale."""
        state = self._get_live_state(names, with_optimizer=True)
        load_fn(state)
        counters = optim.OptimizerCounters.from_tensors(state)
        self._scaler.load_state(counters.loss_scale, counters.steps_at_scale)
        for adam_state in self._optimizer.state.values():
            adam_state["step"].fill_(counters.updates)
