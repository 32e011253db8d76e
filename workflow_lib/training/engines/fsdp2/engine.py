"""FSDP2 over a mesh of replicas, shards and tensor-parallel ranks."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from workflow_lib.models.modules import sharded_units
from workflow_lib.models.tensor_plan import BY_OUTPUT, tensor_plan
from workflow_lib.training import optimizer as optim
from workflow_lib.training.engines.fsdp2 import Fsdp2Settings
from workflow_lib.training.engines.interface import DTYPES, Setup
from workflow_lib.training.engines.native import NativeEngine


class Fsdp2Engine(NativeEngine):
    def __init__(self, setup: Setup, settings: Fsdp2Settings) -> None:
        model, device = setup.model, setup.world.device
        shards = settings.shard_size or settings.data_ranks
        shape = (settings.data_ranks // shards, shards, settings.tensor_parallel_size)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", "shard", "tensor"))
        if settings.tensor_parallel_size > 1:
            _split_layers(model.net, mesh["tensor"])

        options: dict[str, Any] = {
            "mesh": mesh["replica", "shard"] if shape[0] > 1 else mesh["shard"],
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda")
            if settings.offload
            else OffloadPolicy(),
            "reshard_after_forward": settings.reshard_after_forward,
        }
        policy = MixedPrecisionPolicy(DTYPES[setup.precision], reduce_dtype=torch.float32)
        for unit in sharded_units(model.net, settings.wrap):
            fully_shard(unit, mp_policy=policy, **options)
        # The root's input is the batch, whose targets, weights and reference log-probabilities must not be rounded.
        fully_shard(model, mp_policy=replace(policy, cast_forward_inputs=False), **options)

        buffers = dict(model.named_buffers(remove_duplicate=False))
        model.to_empty(device="cpu" if settings.offload else device)
        for path, buffer in buffers.items():
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, buffer.to(device))
        super().__init__(setup, model, settings.data_ranks)

    def gradient_norm(self, gradients: list[Tensor]) -> float:
        """torch's own fails where gradients lie on different meshes."""
        world = self._setup.world
        pieces = ((optim.local(gradient), world.size // _distinct_pieces(gradient)) for gradient in gradients)
        return optim.distributed_norm(pieces, world.device)


def _split_layers(net: nn.Module, mesh: DeviceMesh) -> None:
    styles: dict[str, ParallelStyle] = {
        name: ColwiseParallel() if by == BY_OUTPUT else RowwiseParallel() for name, by in tensor_plan(net).items()
    }
    parallelize_module(net, mesh, styles, src_data_rank=None)


def _distinct_pieces(tensor: Tensor) -> int:
    assert isinstance(tensor, DTensor)
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
