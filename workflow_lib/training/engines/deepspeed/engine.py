"""A training step under DeepSpeed, with ZeRO and its automatic tensor parallelism."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import deepspeed
import torch
from torch import nn

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.hollow import allocate
from workflow_lib.models.tensor_plan import BY_OUTPUT, split_dimension, tensor_plan
from workflow_lib.tasks.learner import Output
from workflow_lib.training import optimizer as optim
from workflow_lib.training.engines.deepspeed import DeepSpeedSettings
from workflow_lib.training.engines.deepspeed.config import deepspeed_config
from workflow_lib.training.engines.deepspeed.native_ops import build_failure, wanted_adam
from workflow_lib.training.engines.deepspeed.state import ZeroState
from workflow_lib.training.engines.interface import DTYPES, Engine, Enter, Read, Setup, Tensors, Update, evaluate_with

log = logging.getLogger(__name__)


class DeepSpeedEngine(Engine):
    def __init__(self, setup: Setup, settings: DeepSpeedSettings) -> None:
        self._setup = setup
        self._settings = settings
        world, net = setup.world, setup.model.net
        if setup.precision == "fp16" and world.device.type == "cpu":
            raise ShardlineError("DeepSpeed does not run fp16 on CPU. Use bf16, or another engine.")
        on_gpu, parameters = world.device.type == "cuda", sum(weight.numel() for weight in net.parameters())
        config = deepspeed_config(settings, setup.training, setup.precision, on_gpu, parameters)
        self._plan = tensor_plan(net) if settings.tensor_parallel_size > 1 else {}
        if self._plan:
            config["tensor_parallel"] = _autotp(self._plan, settings.tensor_parallel_size)
        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), dist_init_required=False)
        adam, self._norm = self._choose_adam(), math.nan

        def make_optimizer(_: Any) -> torch.optim.Optimizer:
            """Late, since tensor parallelism replaces the parameters."""
            training = setup.training
            groups = self._parameter_groups()
            if adam is None:
                return optim.torch_adamw(groups, training)
            kind = getattr(deepspeed.ops.adam, adam)
            return kind(groups, lr=training.learning_rate, betas=training.betas, eps=training.epsilon)  # type: ignore[no-any-return]

        try:
            module = self._module(config)
            self._engine, *_ = deepspeed.initialize(model=module, optimizer=make_optimizer, config=config)
        except ValueError as error:
            if not settings.deepspeed_config:
                raise
            raise ShardlineError(f"DeepSpeed refuses parallel.deepspeed_config: {error}") from error
        if self._plan:  # its check that a group's ranks get the same input fails on a dict. The plan ensures that.
            self._engine.first_dataloader_check.remove()
        self._state = ZeroState(self._engine, net, settings, self._plan, world)
        if not settings.zero_stage:
            self._engine.basic_optimizer.register_step_pre_hook(self._clip)

    def _module(self, config: dict[str, Any]) -> nn.Module:
        """Host memory that is never written costs nothing, so only what DeepSpeed keeps becomes real."""
        model = self._setup.model
        sharded = self._settings.zero_stage == 3 and not self._plan
        # DeepSpeed casts a whole model to the run's precision, but leaves a sharded one as it finds it.
        allocate(model, "cpu", DTYPES[self._setup.precision if sharded else "fp32"])
        if sharded:
            deepspeed.zero.Init(module=model, config_dict_or_path=config)
            for module in model.modules():  # DeepSpeed leaves the buffers of a sharded model where they are
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self._setup.world.device))
        return model

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return optim.parameter_groups(self._setup.model.net, self._setup.training)

    def train_step(self, step: Step, learning_rate: float, enter: Enter) -> Update:
        optim.set_learning_rate(self._engine.basic_optimizer, learning_rate)
        loss = self._run(step, enter)
        if self._setup.precision == "fp16" and not self._engine.was_step_applied():
            return Update(loss, None)
        self._state.updates += 1
        return Update(loss, float(self._engine.get_global_grad_norm()) if self._settings.zero_stage else self._norm)

    def _run(self, step: Step, enter: Enter) -> float:
        total = torch.zeros((), device=self._setup.world.device)
        for index, batch in enumerate(step):
            enter("forward", index)
            loss = self._engine(batch).loss
            enter("backward", index)
            self._engine.backward(loss * (self._settings.data_ranks / step.targets), scale_wrt_gas=False)
            total += loss.detach()
        enter("update", 0)
        self._engine.step()
        return float(total)

    def evaluate(self, batches: Sequence[Batch]) -> list[Output]:
        return evaluate_with(self._engine, batches)

    def state(self, with_optimizer: bool, trained_only: bool) -> Tensors:
        return self._state.gather(with_optimizer, trained_only)

    def restore(self, read: Read, with_optimizer: bool, trained_only: bool) -> None:
        self._state.restore(read, with_optimizer, trained_only)

    def _clip(self, *_: Any) -> None:
        settings = self._settings
        trained = {name: w for name, w in self._setup.model.net.named_parameters() if w.requires_grad}
        gradients = optim.gradients_of(trained.values())
        copies = [
            settings.data_ranks * (settings.tensor_parallel_size if split_dimension(self._plan, name) is None else 1)
            for name in trained
        ]
        self._norm = optim.distributed_norm(zip(gradients, copies, strict=True), self._setup.world.device)
        optim.multiply(gradients, optim.clip_factor(self._norm, self._setup.training.max_grad_norm))

    def _choose_adam(self) -> str | None:
        """The name of DeepSpeed's optimizer, or None for torch's. All ranks choose alike."""
        world, adam = self._setup.world, wanted_adam(self._settings)
        failures = world.gather(adam and build_failure(adam, world.device.type))
        failure = world.broadcast(next(filter(None, failures), None))
        if world.leads and failure:
            log.warning("The optimizer is torch's fused AdamW, because %s cannot be built (%s).", adam, failure)
        elif world.leads and adam:
            where = "is" if self._settings.offload_optimizer else "is not"
            log.info("The optimizer is %s, because its state %s offloaded.", adam, where)
        elif world.leads:
            log.info("The optimizer is torch's fused AdamW, because parallel.optimizer says so.")
        return None if failure else adam


def _autotp(plan: dict[str, int], size: int) -> dict[str, Any]:
    specs = [
        {"patterns": [rf".*\b{re.escape(name)}\.weight$"], "partition_type": "column" if by == BY_OUTPUT else "row"}
        for name, by in plan.items()
    ]
    return {"autotp_size": size, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
