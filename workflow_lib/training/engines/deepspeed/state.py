"""Converts between DeepSpeed's flat ZeRO partitions and Shardline's checkpoints, which hold tensors by name.

DeepSpeed's own checkpoint files cannot change ZeRO stage or engine, so they are not used.
"""

from typing import Any

import deepspeed
import torch
from deepspeed import utils as ds_utils
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from workflow_lib.models.tensor_plan import get_shard_dim
from workflow_lib.training import optimizer as optim
from workflow_lib.training.engines.deepspeed import DeepSpeedSettings
from workflow_lib.training.engines.interface import EngineSetup, LoadFn, StateDict


class ZeroStateAdapter:
    """Reads and writes a DeepSpeed engine's weights and Adam state, one parameter at a time to bound the memory.

    The engine must add 1 to `num_updates` for each optimizer step that it applies.
    """

    def __init__(self, engine: Any, setup: EngineSetup, settings: DeepSpeedSettings, tp_plan: dict[str, int]) -> None:
        self.num_updates = 0
        """Adam's step count, which leaves out the steps that were skipped because fp16 overflowed."""
        self._engine = engine
        self._named_params = dict(setup.model.net.named_parameters())
        self._settings = settings
        self._tp_plan = tp_plan
        self._device = setup.world.device
        self._dp_rank = settings.dp_rank(setup.world.rank)
        if tp_plan:
            self._mesh = DeviceMesh.from_group(ds_utils.groups.get_tensor_model_parallel_group(), "cpu")
        self._allocate_moments()

    def state_dict(self, with_optimizer: bool, trainable_only: bool) -> StateDict:
        """Returns this rank's part of a checkpoint. Each parameter goes to the data-parallel rank that holds least."""
        state, numel_by_rank = {}, [0] * self._settings.dp_size
        for name, param in optim.filter_parameters(self._named_params, trainable_only).items():
            owner = numel_by_rank.index(min(numel_by_rank))
            for key, moment in self._checkpoint_keys(name, with_optimizer).items():
                full = self._get_full_tensor(param, moment)
                numel_by_rank[owner] += full.numel()
                if owner == self._dp_rank:
                    state[key] = self._to_checkpoint_tensor(name, full)
        return state | (self._get_counters().to_tensors() if with_optimizer else {})

    def load_state(self, load_fn: LoadFn, with_optimizer: bool, trainable_only: bool) -> None:
        """Loads each full tensor with `load_fn`, and copies this rank's partition of it into the engine."""
        for name, param in optim.filter_parameters(self._named_params, trainable_only).items():
            keys, shape = self._checkpoint_keys(name, with_optimizer), getattr(param, "ds_shape", param.shape)
            tensors = {key: self._to_checkpoint_tensor(name, torch.empty(shape)) for key in keys}
            load_fn(tensors)
            for key, moment in keys.items():
                self._set_full_tensor(param, moment, optim.to_local(tensors[key]).to(self._device))
        if with_optimizer:
            tensors = optim.OptimizerCounters().to_tensors()
            load_fn(tensors)
            self._set_counters(optim.OptimizerCounters.from_tensors(tensors))

    def _checkpoint_keys(self, name: str, with_optimizer: bool) -> dict[str, str | None]:
        """Maps each checkpoint key of a parameter to the Adam moment that it holds, or to None for the weight."""
        moments = optim.ADAM_MOMENTS if with_optimizer and self._named_params[name].requires_grad else ()
        return {optim.weight_key(name): None, **{optim.moment_key(name, moment): moment for moment in moments}}

    def _to_checkpoint_tensor(self, name: str, tensor: Tensor) -> Tensor:
        """Moves a tensor to the CPU, as a DTensor if tensor parallelism splits its parameter."""
        dim, tensor = get_shard_dim(self._tp_plan, name), tensor.cpu()
        return tensor if dim is None else DTensor.from_local(tensor, self._mesh, [Shard(dim)])

    def _get_full_tensor(self, param: nn.Parameter, moment: str | None) -> Tensor:
        """Returns an fp32 copy of a parameter or of one of its moments, gathered from the ZeRO partitions."""
        value: Tensor
        if self._settings.zero_stage and moment:
            value = ds_utils.safe_get_full_optimizer_state(param, moment)
        elif self._settings.zero_stage and param.requires_grad:
            value = ds_utils.safe_get_full_fp32_param(param)
        elif moment:
            value = self._engine.basic_optimizer.state[param][moment]
        else:
            with deepspeed.zero.GatheredParameters([param]):
                return param.float().detach().clone()
        return value.detach().clone()  # a view would be saved with all of its storage

    @torch.no_grad()
    def _set_full_tensor(self, param: Any, moment: str | None, value: Tensor) -> None:
        stage = self._settings.zero_stage
        if moment is None:
            with deepspeed.zero.GatheredParameters([param], modifier_rank=0):
                param.data.copy_(value)
        if not param.requires_grad:
            return
        if stage == 3:
            # DeepSpeed's setter for whole tensors fails where the ranks do not divide their size.
            size = param.ds_tensor.numel()
            shard = value.flatten()[self._dp_rank * size :][:size]
            shard = nn.functional.pad(shard, (0, size - len(shard)))
            if moment:
                ds_utils.safe_set_local_optimizer_state(param, shard, moment)
            else:
                ds_utils.safe_set_local_fp32_param(param, shard)
        elif stage and moment:
            ds_utils.safe_set_full_optimizer_state(param, value, moment)
        elif stage:
            ds_utils.safe_set_full_fp32_param(param, value)
        elif moment:
            self._engine.basic_optimizer.state[param][moment].copy_(value)

    def _allocate_moments(self) -> None:
        """Creates Adam's state before the first step, so that a checkpoint can be loaded into it."""
        adam, zero = self._engine.basic_optimizer, self._engine.optimizer
        grouped = [param for group in adam.param_groups for param in group["params"]]
        for param in zero.fp32_partitioned_groups_flat if self._settings.zero_stage == 3 else grouped:
            step = torch.zeros((), device=param.device) if isinstance(adam, torch.optim.AdamW) else 0
            adam.state[param] = optim.init_adam_state(param, step)
        if self._settings.zero_stage in (1, 2):
            zero._lazy_init_hp_params_optimizer_state()  # DeepSpeed has no public way to do so before a step

    def _get_counters(self) -> optim.OptimizerCounters:
        if not self._engine.fp16_enabled():
            return optim.OptimizerCounters(self.num_updates)
        scaler = self._engine.optimizer.loss_scaler
        steps = (scaler.cur_iter - scaler.last_overflow_iter - 1) % scaler.scale_window if scaler.dynamic else 0
        return optim.OptimizerCounters(self.num_updates, scaler.cur_scale, steps)

    def _set_counters(self, counters: optim.OptimizerCounters) -> None:
        self.num_updates = counters.updates
        for state in self._engine.basic_optimizer.state.values():
            step = state["step"]
            state["step"] = step.fill_(self.num_updates) if isinstance(step, Tensor) else self.num_updates
        scaler = self._engine.optimizer.loss_scaler if self._engine.fp16_enabled() and counters.loss_scale else None
        if scaler is not None and scaler.dynamic:
            scaler.cur_scale, scaler.cur_iter = counters.loss_scale, counters.steps_at_scale
            scaler.last_overflow_iter = -1
