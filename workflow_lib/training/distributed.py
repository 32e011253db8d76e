"""Chooses a rank's device and precision, joins the process group, and sends values between ranks."""

import os
import re
import resource
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

import torch
import torch.distributed as dist

from workflow_lib.core.errors import ShardlineError
from workflow_lib.training.settings import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

T = TypeVar("T")


def resolve_device_type(requested: str, ranks_per_node: int, gpus_allocated: bool) -> Literal["cpu", "cuda"]:
    """Returns the device type for a `device` setting. Raises if GPUs are expected and torch cannot use them."""
    if requested == "cpu":
        return "cpu"
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus and (gpus_allocated or requested == "cuda"):
        why = "This job was given GPUs" if gpus_allocated else "The device is set to cuda"
        raise ShardlineError(
            f"{why}, but torch {torch.__version__} sees none. {_explain_missing_gpus()} "
            "To run on CPU, set `device: cpu` in the run's `parallel` block, or give `predict` --device cpu."
        )
    for index in range(gpus):
        _check_kernels_exist(index)
    if 0 < gpus < ranks_per_node:
        raise ShardlineError(f"This node has {gpus} GPU(s). Lower parallel.ranks_per_node, which is {ranks_per_node}.")
    return "cuda" if gpus else "cpu"


def _explain_missing_gpus() -> str:
    """Says why torch sees no GPU, and what to do."""
    if torch.version.cuda is None:
        return f"It is built without CUDA. Install a CUDA build: {_format_install_command('cu126')}."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "too old" in str(error):
            problem = f"It is built for CUDA {torch.version.cuda}, which needs a newer driver than this node has."
            return f"{problem} Install a build for an older CUDA: {_format_install_command('cu126')}."
    return "Check the driver and the loaded modules."


def _check_kernels_exist(index: int) -> None:
    """Raises if this build of torch has no code that runs on the GPU with this index."""
    built = [
        (kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    major, minor = torch.cuda.get_device_capability(index)
    # A binary runs on later GPUs of its own generation, and PTX (`compute_`) on all later ones. ROCm lists neither.
    usable = (number <= 10 * major + minor and (kind == "compute" or number // 10 == major) for kind, number in built)
    if built and not any(usable):
        backend = "cu126" if major < 10 else "cu130"
        raise ShardlineError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}, whose compute "
            f"capability is {major}.{minor}. Install a build that has: {_format_install_command(backend)}."
        )


def _format_install_command(backend: str) -> str:
    version = torch.__version__.partition("+")[0]
    return f"`pip install torch=={version}+{backend} --extra-index-url https://download.pytorch.org/whl/{backend}`"


def resolve_precision(requested: Literal["auto"] | Precision, device: torch.device) -> Precision:
    """Returns the precision to train in. `auto` is bf16 on a GPU that supports it natively, and otherwise fp32."""
    if requested != "auto":
        return requested
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def get_device_name(device: torch.device) -> str:
    """Returns the GPU's model name, or "cpu"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def get_peak_memory(device: torch.device) -> int:
    """Returns the most bytes that torch has reserved on a GPU so far, or else that this process has had resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class DistributedContext:
    """Holds this process's device and rank, and offers collectives. The default is a single rank."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    gloo_group: dist.ProcessGroup | None = None
    """The group of all ranks for collectives on Python objects, or None where torch.distributed is not initialised.

    It is always gloo, so that these collectives neither wait for a GPU nor use its memory.
    """
    checkpoint_group: dist.ProcessGroup | None = None
    """Another such group, for saving. A thread's collectives would get mixed up with the loop's in the same group."""

    @classmethod
    def from_torchrun_env(cls, device_type: str, timeout: timedelta) -> Self:
        """Initialises torch.distributed from the environment variables that torchrun sets."""
        local_rank = int(os.environ["LOCAL_RANK"])
        device = torch.device("cuda", local_rank) if device_type == "cuda" else torch.device("cpu")
        if device_type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo", timeout=timeout)
        gloo_group, checkpoint_group = (dist.new_group(backend="gloo", timeout=timeout) for _ in range(2))
        return cls(device, dist.get_rank(), dist.get_world_size(), local_rank, gloo_group, checkpoint_group)

    @property
    def is_main_process(self) -> bool:
        """Returns whether this is rank 0."""
        return self.rank == 0

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        """Sums a tensor on this rank's device over all ranks, in place. A GPU's host does not wait for the result."""
        if self.world_size > 1:
            dist.all_reduce(tensor)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the other ranks."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_main_process else []
        dist.gather_object(value, values or None, dst=0, group=self.gloo_group)
        return values

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, src=0, group=self.gloo_group)
        return values[0]

    def barrier(self) -> None:
        """Waits until every rank has called this method."""
        if self.world_size > 1:
            dist.barrier(group=self.gloo_group)
