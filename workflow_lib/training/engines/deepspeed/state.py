"""Between DeepSpeed's flat partitions and tensors by name, one parameter at a time.

DeepSpeed's own checkpoint files cannot change ZeRO stage or engine, so they are not used.
"""

from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from workflow_lib.models.tensor_plan import get_shard_dim
from workflow_lib.training import optimizer as optim
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.engines.deepspeed import DeepSpeedSettings
from workflow_lib.training.engines.interface import LoadFn, StateDict


class ZeroStateAdapter:
    def __init__(
        self,
        engine: Any,
        net: nn.Module,
        settings: DeepSpeedSettings,
        tp_plan: dict[str, int],
        world: DistributedContext,
    ) -> None:
        self.num_updates = 0
        self._engine = engine
        self._named_params = dict(net.named_parameters())
        self._settings = settings
        self._tp_plan = tp_plan
        self._device = world.device
        self._dp_rank = settings.dp_rank(world.rank)
        if tp_plan:
            self._mesh = DeviceMesh.from_group(fragments.groups.get_tensor_model_parallel_group(), "cpu")
        self._allocate_moments()

    def state_dict(self, with_optimizer: bool, trainable_only: bool) -> StateDict:
        """Each parameter is put together in turn, and kept by the data-parallel rank that holds least so far."""
        state, held = {}, [0] * self._settings.dp_size
        for name, weight in optim.filter_parameters(self._named_params, trainable_only).items():
            keeper = held.index(min(held))
            for key, moment in self._checkpoint_keys(name, with_optimizer).items():
                whole = self._get_full_tensor(weight, moment)
                held[keeper] += whole.numel()
                if keeper == self._dp_rank:
                    state[key] = self._to_checkpoint_tensor(name, whole)
        return state | (self._get_counters().to_tensors() if with_optimizer else {})

    def load_state(self, load_fn: LoadFn, with_optimizer: bool, trainable_only: bool) -> None:
        for name, weight in optim.filter_parameters(self._named_params, trainable_only).items():
            keys, shape = self._checkpoint_keys(name, with_optimizer), getattr(weight, "ds_shape", weight.shape)
            load_fn(tensors := {key: self._to_checkpoint_tensor(name, torch.empty(shape)) for key in keys})
            for key, moment in keys.items():
                self._set_full_tensor(weight, moment, optim.to_local(tensors[key]).to(self._device))
        if with_optimizer:
            load_fn(tensors := optim.OptimizerCounters().to_tensors())
            self._set_counters(optim.OptimizerCounters.from_tensors(tensors))

    def _checkpoint_keys(self, name: str, with_optimizer: bool) -> dict[str, str | None]:
        moments = optim.ADAM_MOMENTS if with_optimizer and self._named_params[name].requires_grad else ()
        return {optim.weight_key(name): None, **{optim.moment_key(name, moment): moment for moment in moments}}

    def _to_checkpoint_tensor(self, name: str, tensor: Tensor) -> Tensor:
        dimension, tensor = get_shard_dim(self._tp_plan, name), tensor.cpu()
        return tensor if dimension is None else DTensor.from_local(tensor, self._mesh, [Shard(dimension)])

    def _get_full_tensor(self, weight: nn.Parameter, moment: str | None) -> Tensor:
        value: Tensor
        if self._settings.zero_stage and moment:
            value = fragments.safe_get_full_optimizer_state(weight, moment)
        elif self._settings.zero_stage and weight.requires_grad:
            value = fragments.safe_get_full_fp32_param(weight)
        elif moment:
            value = self._engine.basic_optimizer.state[weight][moment]
        else:
            with deepspeed.zero.GatheredParameters([weight]):
                value = weight.float()
                return value.detach().clone()
        return value.detach().clone()  # a view would be saved with all of its storage

    @torch.no_grad()
    def _set_full_tensor(self, weight: Any, moment: str | None, value: Tensor) -> None:
        stage = self._settings.zero_stage
        if moment is None:
            with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
                weight.data.copy_(value)
        if not weight.requires_grad:
            return
        if stage == 3:
            # DeepSpeed's setter for whole tensors fails where the ranks do not divide their size.
            size = weight.ds_tensor.numel()
            mine = value.flatten()[self._dp_rank * size :][:size]
            mine = nn.functional.pad(mine, (0, size - len(mine)))
            if moment:
                fragments.safe_set_local_optimizer_state(weight, mine, moment)
            else:
                fragments.safe_set_local_fp32_param(weight, mine)
        elif stage and moment:
            fragments.safe_set_full_optimizer_state(weight, value, moment)
        elif stage:
            fragments.safe_set_full_fp32_param(weight, value)
        elif moment:
            self._engine.basic_optimizer.state[weight][moment].copy_(value)

    def _allocate_moments(self) -> None:
        adam, zero = self._engine.basic_optimizer, self._engine.optimizer
        grouped = [weight for group in adam.param_groups for weight in group["params"]]
        for weight in zero.fp32_partitioned_groups_flat if self._settings.zero_stage == 3 else grouped:
            step = torch.zeros((), device=weight.device) if isinstance(adam, torch.optim.AdamW) else 0
            adam.state[weight] = optim.init_adam_state(weight, step)
        if self._settings.zero_stage in (1, 2):
            zero._lazy_init_hp_params_optimizer_state()  # DeepSpeed has no public way to do so before a step

    def _get_counters(self) -> optim.OptimizerCounters:
        if not self._engine.fp16_enabled():
            return optim.OptimizerCounters(self.num_updates)
        scaler = self._engine.optimizer.loss_scaler
        age = (scaler.cur_iter - scaler.last_overflow_iter - 1) % scaler.scale_window if scaler.dynamic else 0
        return optim.OptimizerCounters(self.num_updates, scaler.cur_scale, age)

    def _set_counters(self, counters: optim.OptimizerCounters) -> None:
        self.num_updates = counters.updates
        for entry in self._engine.basic_optimizer.state.values():
            step = entry["step"]
            entry["step"] = step.fill_(self.num_updates) if isinstance(step, Tensor) else self.num_updates
        if (
            self._engine.fp16_enabled()
            and counters.loss_scale
            and (scaler := self._engine.optimizer.loss_scaler).dynamic
        ):
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = (
                counters.loss_scale,
                counters.steps_at_scale,
                -1,
            )
