"""Implements `engine: deepspeed` with ZeRO and DeepSpeed's automatic tensor parallelism (AutoTP)."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import deepspeed
import torch
from torch import nn

from workflow_lib.batching.generator import Batch, Step
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.tensor_plan import COLWISE, build_tensor_parallel_plan, get_shard_dim
from workflow_lib.models.weight_sources import WeightSource, allocate
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.training import optimizer as optim
from workflow_lib.training.distributed import DTYPES
from workflow_lib.training.engines.deepspeed import DeepSpeedSettings
from workflow_lib.training.engines.deepspeed.config import build_deepspeed_config
from workflow_lib.training.engines.deepspeed.native_ops import preferred_adam_name, try_build_adam
from workflow_lib.training.engines.deepspeed.state import ZeroStateAdapter
from workflow_lib.training.engines.interface import (
    Engine,
    EngineSetup,
    LoadFn,
    PhaseCallback,
    StateDict,
    StepResult,
    sum_outputs,
)

log = logging.getLogger(__name__)


class DeepSpeedEngine(Engine):
    """Trains through `deepspeed.initialize`. `PipelineEngine` extends it for pipeline parallelism."""

    def __init__(self, setup: EngineSetup, settings: DeepSpeedSettings) -> None:
        self._setup = setup
        self._settings = settings
        world, net = setup.world, setup.model.net
        if setup.precision == "fp16" and world.device.type == "cpu":
            raise ShardlineError("DeepSpeed does not run fp16 on CPU. Use bf16, or another engine.")
        on_gpu, num_params = world.device.type == "cuda", sum(param.numel() for param in net.parameters())
        config = build_deepspeed_config(settings, setup.training, setup.precision, on_gpu, num_params)
        self._tp_plan = build_tensor_parallel_plan(net) if settings.tensor_parallel_size > 1 else {}
        if self._tp_plan:
            config["tensor_parallel"] = _build_autotp_config(self._tp_plan, settings.tensor_parallel_size)
        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), dist_init_required=False)
        adam, self._grad_norm = self._select_adam(), torch.tensor(torch.nan)

        def make_optimizer(_: Any) -> Any:
            """DeepSpeed calls this function after tensor parallelism has replaced the parameters."""
            groups, training = self._build_param_groups(), setup.training
            if adam is None:
                return optim.build_adamw(groups, training)
            adam_class = getattr(deepspeed.ops.adam, adam)
            return adam_class(groups, lr=training.learning_rate, betas=training.betas, eps=training.epsilon)

        try:
            module = self._build_module(config)
            self._engine, *_ = deepspeed.initialize(model=module, optimizer=make_optimizer, config=config)
        except ValueError as error:
            if not settings.deepspeed_config:
                raise
            raise ShardlineError(f"DeepSpeed refuses parallel.deepspeed_config: {error}") from error
        if self._tp_plan:
            # DeepSpeed's check that a group's ranks get the same input fails on a dict. Batching already ensures it.
            self._engine.first_dataloader_check.remove()
        self._state = ZeroStateAdapter(self._engine, setup, settings, self._tp_plan)
        if not settings.zero_stage:
            self._engine.basic_optimizer.register_step_pre_hook(self._clip_grads)

    def _build_module(self, config: dict[str, Any]) -> nn.Module:
        """Returns the module to initialise. Its host memory is never written, so only the kept shards take space."""
        model = self._setup.model
        sharded = self._settings.zero_stage == 3 and not self._tp_plan
        self._allocate(model, "cpu" if self._settings.zero_stage == 3 or self._tp_plan else self._setup.world.device)
        if sharded:
            deepspeed.zero.Init(module=model, config_dict_or_path=config)
            for module in model.modules():  # DeepSpeed leaves the buffers of a sharded model where they are
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self._setup.world.device))
        return model

    def _allocate(self, module: nn.Module, device: torch.device | str) -> None:
        """Allocates the weights in the dtype that DeepSpeed keeps, since it would cast any other by a whole copy."""
        allocate(module, device, DTYPES[self._setup.precision if self._settings.zero_stage else "fp32"])

    def _build_param_groups(self) -> list[dict[str, Any]]:
        return optim.build_param_groups(self._setup.model.net, self._setup.training)

    def train_step(self, step: Step, learning_rate: float, on_phase: PhaseCallback) -> StepResult:
        """Makes one optimizer step. DeepSpeed itself reads from the device, to test for an overflow and to clip."""
        optim.set_learning_rate(self._engine.basic_optimizer, learning_rate)
        sums = sum_outputs(self._forward_backward_step(step, on_phase))
        if self._setup.precision == "fp16" and not self._engine.was_step_applied():
            return StepResult(sums, torch.tensor(torch.inf), skipped=torch.tensor(True))
        self._state.num_updates += 1
        grad_norm = self._engine.get_global_grad_norm() if self._settings.zero_stage else self._grad_norm
        return StepResult(sums, torch.as_tensor(grad_norm).reshape(()), skipped=torch.tensor(False))

    def _forward_backward_step(self, step: Step, on_phase: PhaseCallback) -> list[TaskOutput]:
        """Runs every micro-batch and the optimizer, and returns the detached outputs."""
        outputs = []
        for index, batch in enumerate(step):
            on_phase("forward", index)
            output = self._engine(batch)
            on_phase("backward", index)
            self._engine.backward(output.loss * (self._settings.dp_size / step.targets), scale_wrt_gas=False)
            outputs.append(output.detach())
        on_phase("update", 0)
        self._engine.step()
        return outputs

    def evaluate(self, batches: Sequence[Batch]) -> list[TaskOutput]:
        """Returns each batch's output from DeepSpeed's wrapper of the model, without dropout or gradients."""
        return self._evaluate_with(self._engine, batches)

    def load_weights(self, sources: Mapping[str, WeightSource]) -> None:
        """Reads this rank's partition of each parameter that has a source."""
        self._state.load_weights(sources)

    def state_dict(self, names: Collection[str], with_optimizer: bool, copy: bool = False) -> StateDict:
        """Gathers ZeRO's partitions, and returns this rank's share of a checkpoint, always as a copy."""
        return self._state.state_dict(names, with_optimizer)

    def load_state(self, load_fn: LoadFn, names: Collection[str]) -> None:
        """Has `load_fn` fill each of a checkpoint's tensors, and copies this rank's partition into the engine."""
        self._state.load_state(load_fn, names)

    def _clip_grads(self, *_: Any) -> None:
        """Computes the gradient norm and clips by it, before each optimizer step of ZeRO stage 0."""
        params = optim.get_trainable_parameters(self._setup.model.net)
        grads = optim.materialize_grads(params.values())
        dp_size, tp_size = self._settings.dp_size, self._settings.tensor_parallel_size
        copies = [dp_size * (tp_size if get_shard_dim(self._tp_plan, name) is None else 1) for name in params]
        self._grad_norm = optim.compute_global_norm(zip(grads, copies, strict=True), self._setup.world.device)
        torch._foreach_div_(grads, optim.compute_grad_scale(self._grad_norm, self._setup.training.max_grad_norm))

    def _select_adam(self) -> str | None:
        """Returns the name of DeepSpeed's Adam class if every rank can build it, or None for torch's AdamW."""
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
        {"patterns": [rf".*\b{re.escape(name)}\.weight$"], "partition_type": "column" if split == COLWISE else "row"}
        for name, split in plan.items()
    ]
    return {"autotp_size": size, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
