"""Copies values to a device, and seeds it, without making the host wait. Importing this module imports torch."""

import ctypes

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def copy_to_device(values: ArrayLike | Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the values as a tensor on `device`, where the copy is queued behind the device's other work.

    `torch.as_tensor(values, device=...)` would wait until a GPU has finished all of that work.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seeds the random generators of the CPU and of `device`.

    `torch.manual_seed` also keeps a stack trace for every backend that is not in use, and so stats dozens of files.
    """
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def trim_host_memory() -> None:
    """Returns the heap's free pages to the system. Tensors of ever-changing shapes leave hundreds of MB of gaps."""
    ctypes.CDLL(None).malloc_trim(0)
