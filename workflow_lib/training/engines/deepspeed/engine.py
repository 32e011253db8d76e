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
from workflow_lib.models.meta_init import allocate
from workflow_lib.models.tensor_plan import COLWISE, build_tensor_parallel_plan, get_shard_dim
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.training import optimizer as optim
from workflow_lib.training.engines.deepspeed import DeepSpeedSettings
from workflow_lib.training.engines.deepspeed.config import build_deepspeed_config
from workflow_lib.training.engines.deepspeed.native_ops import preferred_adam_name, try_build_adam
from workflow_lib.training.engines.deepspeed.state import ZeroStateAdapter
from workflow_lib.training.engines.interface import (
    DTYPES,
    Engine,
    EngineSetup,
    LoadFn,
    PhaseCallback,
    StateDict,
    StepResult,
    evaluate_batches,
)

log = logging.getLogger(__name__)


class DeepSpeedEngine(Engine):
    def __init__(self, setup: EngineSetup, settings: DeepSpeedSettings) -> None:
        self._setup = setup
        self._settings = settings
        world, net = setup.world, setup.model.net
        if setup.precision == "fp16" and world.device.type == "cpu":
            raise ShardlineError("DeepSpeed does not run fp16 on CPU. Use bf16, or another engine.")
        on_gpu, parameters = world.device.type == "cuda", sum(weight.numel() for weight in net.parameters())
        config = build_deepspeed_config(settings, setup.training, setup.precision, on_gpu, parameters)
        self._tp_plan = build_tensor_parallel_plan(net) if settings.tensor_parallel_size > 1 else {}
        if self._tp_plan:
            config["tensor_parallel"] = _build_autotp_config(self._tp_plan, settings.tensor_parallel_size)
        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), dist_init_required=False)
        adam, self._grad_norm = self._select_adam(), math.nan

        def make_optimizer(_: Any) -> torch.optim.Optimizer:
            """Late, since tensor parallelism replaces the parameters."""
            training = setup.training
            groups = self._build_param_groups()
            if adam is None:
                return optim.build_adamw(groups, training)
            kind = getattr(deepspeed.ops.adam, adam)
            return kind(groups, lr=training.learning_rate, betas=training.betas, eps=training.epsilon)  # type: ignore[no-any-return]

        try:
            module = self._build_module(config)
            self._engine, *_ = deepspeed.initialize(model=module, optimizer=make_optimizer, config=config)
        except ValueError as error:
            if not settings.deepspeed_config:
                raise
            raise ShardlineError(f"DeepSpeed refuses parallel.deepspeed_config: {error}") from error
        if self._tp_plan:  # its check that a group's ranks get the same input fails on a dict. The plan ensures that.
            self._engine.first_dataloader_check.remove()
        self._state = ZeroStateAdapter(self._engine, net, settings, self._tp_plan, world)
        if not settings.zero_stage:
            self._engine.basic_optimizer.register_step_pre_hook(self._clip_grads)

    def _build_module(self, config: dict[str, Any]) -> nn.Module:
        """Host memory that is never written costs nothing, so only what DeepSpeed keeps becomes real."""
        model = self._setup.model
        sharded = self._settings.zero_stage == 3 and not self._tp_plan
        # DeepSpeed casts a whole model to the run's precision, but leaves a sharded one as it finds it.
        allocate(model, "cpu", DTYPES[self._setup.precision if sharded else "fp32"])
        if sharded:
            deepspeed.zero.Init(module=model, config_dict_or_path=config)
            for module in model.modules():  # DeepSpeed leaves the buffers of a sharded model where they are
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self._setup.world.device))
        return model

    def _build_param_groups(self) -> list[dict[str, Any]]:
        return optim.build_param_groups(self._setup.model.net, self._setup.training)

    def train_step(self, step: Step, learning_rate: float, on_phase: PhaseCallback) -> StepResult:
        optim.set_learning_rate(self._engine.basic_optimizer, learning_rate)
        loss = self._forward_backward_step(step, on_phase)
        if self._setup.precision == "fp16" and not self._engine.was_step_applied():
            return StepResult(loss, None)
        self._state.num_updates += 1
        return StepResult(
            loss, float(self._engine.get_global_grad_norm()) if self._settings.zero_stage else self._grad_norm
        )

    def _forward_backward_step(self, step: Step, enter: PhaseCallback) -> float:
        total = torch.zeros((), device=self._setup.world.device)
        for index, batch in enumerate(step):
            enter("forward", index)
            loss = self._engine(batch).loss
            enter("backward", index)
            self._engine.backward(loss * (self._settings.dp_size / step.targets), scale_wrt_gas=False)
            total += loss.detach()
        enter("update", 0)
        self._engine.step()
        return float(total)

    def evaluate(self, batches: Sequence[Batch]) -> list[TaskOutput]:
        return evaluate_batches(self._engine, batches)

    def state_dict(self, with_optimizer: bool, trainable_only: bool) -> StateDict:
        return self._state.state_dict(with_optimizer, trainable_only)

    def load_state(self, load_fn: LoadFn, with_optimizer: bool, trainable_only: bool) -> None:
        self._state.load_state(load_fn, with_optimizer, trainable_only)

    def _clip_grads(self, *_: Any) -> None:
        settings = self._settings
        trained = {name: w for name, w in self._setup.model.net.named_parameters() if w.requires_grad}
        gradients = optim.materialize_grads(trained.values())
        copies = [
            settings.dp_size * (settings.tensor_parallel_size if get_shard_dim(self._tp_plan, name) is None else 1)
            for name in trained
        ]
        self._grad_norm = optim.compute_global_norm(zip(gradients, copies, strict=True), self._setup.world.device)
        optim.scale_grads_(gradients, optim.compute_clip_coef(self._grad_norm, self._setup.training.max_grad_norm))

    def _select_adam(self) -> str | None:
        """The name of DeepSpeed's optimizer, or None for torch's. All ranks choose alike."""
        world, adam = self._setup.world, preferred_adam_name(self._settings)
        failures = world.gather(adam and try_build_adam(adam, world.device.type))
        failure = world.broadcast(next(filter(None, failures), None))
        if world.is_main_process and failure:
            log.warning("The optimizer is torch's fused AdamW, because %s cannot be built (%s).", adam, failure)
        elif world.is_main_process and adam:
            where = "is" if self._settings.offload_optimizer else "is not"
            log.info("The optimizer is %s, because its state %s offloaded.", adam, where)
        elif world.is_main_process:
            log.info("The optimizer is torch's fused AdamW, because parallel.optimizer says so.")
        return None if failure else adam


def _build_autotp_config(plan: dict[str, int], size: int) -> dict[str, Any]:
    specs = [
        {"patterns": [rf".*\b{re.escape(name)}\.weight$"], "partition_type": "column" if by == COLWISE else "row"}
        for name, by in plan.items()
    ]
    return {"autotp_size": size, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
