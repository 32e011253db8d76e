"""An operation with two implementations: a reference that runs anywhere, and a fused one for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Workload:
    """The sizes that a kernel is tried on."""

    device: torch.device
    dtype: torch.dtype
    num_tokens: int
    max_length: int
    hidden_size: int
    num_heads: int
    num_tags: int = 0
    causal: bool = False

    @property
    def lengths(self) -> list[int]:
        """From the longest down, and then again, for as many as make up the tokens."""
        sizes = np.resize(np.linspace(self.max_length, 1, 8).astype(int), self.num_tokens)
        return [int(size) for size in sizes[: np.searchsorted(sizes.cumsum(), self.num_tokens) + 1]]

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(int(np.prod(shape)) + len(shape))
        return torch.randn(shape, generator=generator, device=self.device).to(dtype or self.dtype)


@dataclass(eq=False)
class KernelOp:
    name: str
    reference: Callable[..., Tensor]
    fused_path: str
    """As `module:function`. It is imported late, since Triton may be missing."""
    make_example_inputs: Callable[[Workload], tuple[Any, ...]]
    fused_device: torch.device | None = None
    """Where the fused one has been chosen, for this process."""

    @cached_property
    def fused(self) -> Callable[..., Tensor]:
        function: Callable[..., Tensor] = resolve_name(self.fused_path)
        return function

    def __call__(self, first: Tensor, *others: Any) -> Tensor:
        return (self.fused if first.device == self.fused_device and first.numel() else self.reference)(first, *others)
