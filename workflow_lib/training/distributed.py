"""A rank's place among the others, and the small messages that they exchange."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

import torch
import torch.distributed as dist

from workflow_lib.core.errors import ShardlineError
from workflow_lib.training.settings import Precision

Value = TypeVar("Value")


def resolve_device_type(requested: str, ranks_per_node: int, gpus_allocated: bool) -> Literal["cpu", "cuda"]:
    if requested == "cpu":
        return "cpu"
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not visible and (gpus_allocated or requested == "cuda"):
        why = "This job was given GPUs" if gpus_allocated else "The device is to be cuda"
        build = "this torch is built without CUDA" if torch.version.cuda is None else "check the driver and modules"
        raise ShardlineError(
            f"{why}, but torch {torch.__version__} sees none ({build}). "
            "To run on CPU, set `device: cpu` in the run's `parallel` block, or give `predict` --device cpu."
        )
    if 0 < visible < ranks_per_node:
        raise ShardlineError(
            f"parallel.ranks_per_node is {ranks_per_node}, but this node shows {visible} GPU(s). Lower it."
        )
    return "cuda" if visible else "cpu"


def resolve_precision(requested: Literal["auto"] | Precision, device: torch.device) -> Precision:
    if requested != "auto":
        return requested
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    gloo_group: dist.ProcessGroup | None = None
    """Always gloo, so that a message neither waits for a GPU nor takes its memory."""

    @classmethod
    def from_torchrun_env(cls, device_type: str, timeout: timedelta) -> Self:
        """From the variables that torchrun sets."""
        local_rank = int(os.environ["LOCAL_RANK"])
        device = torch.device("cuda", local_rank) if device_type == "cuda" else torch.device("cpu")
        if device_type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo", timeout=timeout)
        messages = dist.new_group(backend="gloo", timeout=timeout)
        return cls(device, dist.get_rank(), dist.get_world_size(), local_rank, messages)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value on the leader, and an empty list on the others."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_main_process else []
        dist.gather_object(value, values or None, dst=0, group=self.gloo_group)
        return values

    def broadcast(self, value: Value) -> Value:
        """The leader's value on every rank."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self.gloo_group)
        return box[0]

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier(group=self.gloo_group)
