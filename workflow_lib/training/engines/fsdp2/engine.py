"""Implements `engine: fsdp2` with torch's `fully_shard`."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from workflow_lib.models.modules import select_fsdp_units
from workflow_lib.models.tensor_plan import COLWISE, build_tensor_parallel_plan
from workflow_lib.training import optimizer as optim
from workflow_lib.training.distributed import DTYPES
from workflow_lib.training.engines.fsdp2 import Fsdp2Settings
from workflow_lib.training.engines.interface import EngineSetup
from workflow_lib.training.engines.native import TorchEngine


class Fsdp2Engine(TorchEngine):
    """Shards the model over a device mesh of replicas, shards and tensor-parallel ranks. Gradients reduce in fp32."""

    def __init__(self, setup: EngineSetup, settings: Fsdp2Settings) -> None:
        model, device = setup.model, setup.world.device
        shards = settings.shard_size or settings.dp_size
        shape = (settings.dp_size // shards, shards, settings.tensor_parallel_size)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", "shard", "tensor"))
        if settings.tensor_parallel_size > 1:
            _apply_tensor_parallel(model.net, mesh["tensor"])

        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if settings.offload else OffloadPolicy()
        options: dict[str, Any] = {
            "mesh": mesh["replica", "shard"] if shape[0] > 1 else mesh["shard"],
            "offload_policy": offload,
        }
        policy = MixedPrecisionPolicy(DTYPES[setup.precision], reduce_dtype=torch.float32)
        for unit in select_fsdp_units(model.net, settings.wrap):
            fully_shard(unit, mp_policy=policy, reshard_after_forward=settings.reshard_after_forward, **options)
        # The root's input is the batch, whose targets, weights and reference log-probabilities must not be rounded.
        # Its weights stay gathered, since the backward pass needs them first.
        fully_shard(model, mp_policy=replace(policy, cast_forward_inputs=False), reshard_after_forward=False, **options)

        buffers = dict(model.named_buffers(remove_duplicate=False))
        model.to_empty(device="cpu" if settings.offload else device)
        for path, buffer in buffers.items():
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, buffer.to(device))
        super().__init__(setup, model, settings.dp_size, (mesh.get_local_rank("replica"), shape[0]))

    def compute_grad_norm(self, grads: list[Tensor]) -> Tensor:
        """Returns the gradient's norm from the local shards, since torch's function fails on a mix of meshes."""
        world = self._setup.world
        shards = ((optim.to_local(grad), world.world_size // _num_shards(grad)) for grad in grads)
        return optim.compute_global_norm(shards, world.device)


def _apply_tensor_parallel(net: nn.Module, mesh: DeviceMesh) -> None:
    plan = build_tensor_parallel_plan(net)
    styles: dict[str, ParallelStyle]
    styles = {name: ColwiseParallel() if split == COLWISE else RowwiseParallel() for name, split in plan.items()}
    parallelize_module(net, mesh, styles, src_data_rank=None)


def _num_shards(tensor: Tensor) -> int:
    """Returns into how many different shards a DTensor is split."""
    assert isinstance(tensor, DTensor)
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
