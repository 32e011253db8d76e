"""Defines an operation with two implementations: a PyTorch reference that runs anywhere, and a fused GPU kernel."""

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
    """Holds the device, dtype and sizes of the random inputs that a fused kernel is checked on."""

    device: torch.device
    dtype: torch.dtype
    num_tokens: int
    """About how many tokens the inputs have, over all samples."""
    max_length: int
    """The number of tokens in the longest sample."""
    hidden_size: int
    """The number of features of a token, over all attention heads."""
    num_heads: int
    num_tags: int = 0
    """The number of tags of a CRF."""
    causal: bool = False
    """Whether attention is checked with a causal mask."""
    has_sliding_window: bool = False
    """Whether attention is checked with a sliding window."""
    norm_offset: float = 0.0
    """What RMSNorm adds to its weight."""
    norm_casts_last: bool = False
    """Whether RMSNorm multiplies by its weight in fp32."""

    @property
    def lengths(self) -> list[int]:
        """Sample lengths that fall from `max_length` to 1, repeatedly, until they add up to at least `num_tokens`."""
        sizes = np.resize(np.linspace(self.max_length, 1, 8).astype(int), self.num_tokens)
        return [int(size) for size in sizes[: np.searchsorted(sizes.cumsum(), self.num_tokens) + 1]]

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns normal random values that depend only on the shape, without using torch's global generator."""
        generator = torch.Generator(self.device).manual_seed(int(np.prod(shape)) + len(shape))
        return torch.randn(shape, generator=generator, device=self.device).to(dtype or self.dtype)


@dataclass(eq=False)
class KernelOp:
    """A callable that runs the fused kernel for inputs on `fused_device`, and the reference for all others."""

    name: str
    """The operation's key under `parallel.kernels` in the config, and its name in the log."""
    reference: Callable[..., Tensor]
    """The PyTorch implementation. It takes the same arguments as the fused kernel."""
    fused_path: str
    """The fused kernel, as `module:function`. It is imported on first use, since Triton or Liger may be missing."""
    make_example_inputs: Callable[[Workload], tuple[Any, ...]]
    """Returns the arguments with which the two implementations are compared."""
    fused_device: torch.device | None = None
    """The device on which this process has enabled the fused kernel. With None, the reference always runs."""

    @cached_property
    def fused(self) -> Callable[..., Tensor]:
        """The fused implementation, which is imported on first access."""
        function: Callable[..., Tensor] = resolve_name(self.fused_path)
        return function

    def enable(self, device: torch.device) -> None:
        """Makes inputs on `device` run the fused kernel, and imports it now, since Dynamo cannot trace an import."""
        self.fused_device, self.fused = device, self.fused

    def is_fused_for(self, first: Tensor) -> bool:
        """Returns whether a call with this first argument runs the fused kernel."""
        return self.fused_device is not None and first.device == self.fused_device and first.numel() > 0

    def __call__(self, first: Tensor, *others: Any) -> Tensor:
        return (self.fused if self.is_fused_for(first) else self.reference)(first, *others)
