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
    tokens: int
    longest: int
    width: int
    heads: int
    tags: int = 0
    causal: bool = False

    @property
    def lengths(self) -> list[int]:
        """From the longest down, and then again, for as many as make up the tokens."""
        sizes = np.resize(np.linspace(self.longest, 1, 8).astype(int), self.tokens)
        return [int(size) for size in sizes[: np.searchsorted(sizes.cumsum(), self.tokens) + 1]]

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(int(np.prod(shape)) + len(shape))
        return torch.randn(shape, generator=generator, device=self.device).to(dtype or self.dtype)


@dataclass(eq=False)
class Operation:
    name: str
    reference: Callable[..., Tensor]
    fused_at: str
    """As `module:function`. It is imported late, since Triton may be missing."""
    example: Callable[[Workload], tuple[Any, ...]]
    device: torch.device | None = None
    """Where the fused one has been chosen, for this process."""

    @cached_property
    def fused(self) -> Callable[..., Tensor]:
        function: Callable[..., Tensor] = resolve_name(self.fused_at)
        return function

    def __call__(self, first: Tensor, *others: Any) -> Tensor:
        return (self.fused if first.device == self.device and first.numel() else self.reference)(first, *others)
