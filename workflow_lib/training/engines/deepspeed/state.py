"""Converts between DeepSpeed's flat ZeRO partitions and Shardline's checkpoints, which hold tensors by name.

DeepSpeed's own checkpoint files cannot change ZeRO stage or engine, so they are not used.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import deepspeed
import torch
from deepspeed import utils as ds_utils
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from workflow_lib.models.tensor_plan import get_shard_dim
from workflow_lib.models.weight_sources import WeightSource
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

    def load_weights(self, sources: Mapping[str, WeightSource]) -> None:
        """Sets each parameter that has a source. Under ZeRO-3, a rank reads only its partition."""
        for name, param in self._iter_params(sources):
            self._set_tensor(param, None, self._tensor_parallel_part(name, sources[name]))

    def state_dict(self, names: Collection[str], with_optimizer: bool) -> StateDict:
        """Returns this rank's part of a checkpoint. Each parameter goes to the data-parallel rank that holds least."""
        state, numel_by_rank = {}, [0] * self._settings.dp_size
        for name, param in self._iter_params(names):
            owner = numel_by_rank.index(min(numel_by_rank))
            for key, moment in self._checkpoint_keys(name, with_optimizer).items():
                full = self._get_full_tensor(param, moment)
                numel_by_rank[owner] += full.numel()
                if owner == self._dp_rank:
                    state[key] = self._to_checkpoint_tensor(name, full)
        return state | (self._get_counters().to_tensors() if with_optimizer else {})

    def load_state(self, load_fn: LoadFn, names: Collection[str]) -> None:
        """Loads each full tensor with `load_fn`, and copies this rank's partition of it into the engine."""
        for name, param in self._iter_params(names):
            for key, moment in self._checkpoint_keys(name, with_optimizer=True).items():
                tensor = self._to_checkpoint_tensor(name, torch.empty(getattr(param, "ds_shape", param.shape)))
                load_fn({key: tensor})
                self._set_tensor(param, moment, WeightSource.from_tensor(optim.to_local(tensor), False))
        tensors = optim.OptimizerCounters().to_tensors()
        load_fn(tensors)
        self._set_counters(optim.OptimizerCounters.from_tensors(tensors))

    def _iter_params(self, names: Collection[str]) -> Iterator[tuple[str, nn.Parameter]]:
        """Yields the named parameters that this pipeline stage has, in an order that is the same on all its ranks."""
        return ((name, param) for name, param in self._named_params.items() if name in names)

    def _tensor_parallel_part(self, name: str, source: WeightSource) -> WeightSource:
        if (dim := get_shard_dim(self._tp_plan, name)) is None:
            return source
        shape, offsets = list(source.shape), [0] * len(source.shape)
        shape[dim] //= self._mesh.size()
        offsets[dim] = shape[dim] * self._mesh.get_local_rank()
        return replace(source, shape=torch.Size(shape), read=lambda rows: source.read_shard(offsets, shape)[rows])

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
    def _set_tensor(self, param: Any, moment: str | None, source: WeightSource) -> None:
        """Sets a parameter and its fp32 master copy, or one of its moments."""
        if self._settings.zero_stage == 3:
            # DeepSpeed's setters for whole tensors fail where the ranks do not divide their size.
            size = param.ds_tensor.numel()
            value = source.read_flat(self._dp_rank * size, size).to(self._device, torch.float32)
            set_weight, set_moment = ds_utils.safe_set_local_fp32_param, ds_utils.safe_set_local_optimizer_state
        else:
            value = source.read(...).to(self._device, torch.float32)
            set_weight, set_moment = ds_utils.safe_set_full_fp32_param, ds_utils.safe_set_full_optimizer_state
        if moment and self._settings.zero_stage:
            set_moment(param, value, moment)
        elif moment:
            self._engine.basic_optimizer.state[param][moment].copy_(value)
        else:
            if self._settings.zero_stage == 3:
                param.partition()  # a gathered copy would keep the old values
            getattr(param, "ds_tensor", param).data.copy_(value)
            if self._settings.zero_stage and param.requires_grad:
                set_weight(param, value)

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
