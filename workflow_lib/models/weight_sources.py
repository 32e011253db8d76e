"""Remembers where the values of a model's meta parameters come from, so that each rank can read only its own part."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

Rows = slice | EllipsisType
"""A range of a tensor's first dimension, or `...` for the whole tensor."""
MAX_ELEMENTS_PER_CHUNK = 1 << 24
"""`WeightSource.row_chunks` splits a tensor into parts of about this many elements."""


@dataclass(frozen=True)
class WeightSource:
    """Describes a tensor that is not in memory, and reads any range of its rows."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Rows], Tensor]
    """Returns the rows as a CPU tensor."""
    is_pretrained: bool = True
    """Whether the values follow from the base model's files. Otherwise they are random or trained."""

    @classmethod
    def from_tensor(cls, tensor: Tensor, is_pretrained: bool) -> Self:
        """Returns the source of a tensor that is in memory after all, such as a new head."""
        return cls(tensor.shape, tensor.dtype, tensor.detach().__getitem__, is_pretrained)

    @classmethod
    def zeros(cls, shape: torch.Size, dtype: torch.dtype, is_pretrained: bool) -> Self:
        """Returns a source that takes no memory, for a model that is only looked at."""
        return cls.from_tensor(torch.zeros((), dtype=dtype, device="cpu").expand(shape), is_pretrained)

    def to(self, dtype: torch.dtype) -> Self:
        """Returns a source of the same values in another dtype."""
        return replace(self, dtype=dtype, read=lambda rows: self.read(rows).to(dtype))

    def with_callback(self, callback: Callable[[], object]) -> Self:
        """Returns a source that calls `callback` before each read, such as to report progress."""

        def read(rows: Rows) -> Tensor:
            callback()
            return self.read(rows)

        return replace(self, read=read)

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return self.shape.numel() * self.dtype.itemsize

    def row_chunks(self) -> list[slice]:
        """Returns ranges of rows that cover the tensor, and are each small enough to hold."""
        step = max(1, MAX_ELEMENTS_PER_CHUNK // math.prod(self.shape[1:]))
        return [slice(start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step)]

    def read_shard(self, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """Returns the part that starts at `offsets` and has the shape `sizes`, as a DTensor's local shard does."""
        if not math.prod(sizes):
            return torch.empty(tuple(sizes), dtype=self.dtype)
        rows, *others = (slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
        return self.read(rows)[:, *others]

    def read_flat(self, start: int, size: int) -> Tensor:
        """Returns `size` elements of the flattened tensor from `start` on, with zeros past the tensor's end."""
        width, stop = math.prod(self.shape[1:]), min(start + size, self.shape.numel())
        if stop <= start:
            return torch.zeros(size, dtype=self.dtype)
        rows = self.read(slice(start // width, -(-stop // width)) if self.shape else ...)
        return nn.functional.pad(rows.flatten()[start % width :][: stop - start], (0, start + size - stop))


_SOURCES = WeakIdKeyDictionary()


def set_weight_source(param: Tensor, source: WeightSource) -> None:
    """Records the source of a parameter, for as long as that parameter object lives."""
    _SOURCES[param] = source


def get_weight_source(param: Tensor) -> WeightSource:
    """Returns the source of a meta parameter. A parameter that has values is its own source."""
    recorded: WeightSource | None = _SOURCES.get(param)
    if not param.is_meta:
        return WeightSource.from_tensor(param, is_pretrained=bool(recorded and recorded.is_pretrained))
    assert recorded, "a meta parameter was created without a source"
    return recorded


def get_weight_sources(module: nn.Module) -> dict[str, WeightSource]:
    """Returns the source of each parameter, by name."""
    return {name: get_weight_source(param) for name, param in module.named_parameters()}


def replace_parameters(module: nn.Module, make_tensor: Callable[[nn.Parameter], Tensor]) -> None:
    """Replaces each parameter by the tensor that `make_tensor` returns for it. Ties and sources are kept."""
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for owner in module.modules():
        for name, old in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in replaced:
                tensor = make_tensor(old)
                replaced[old] = old if tensor is old else nn.Parameter(tensor.detach(), old.requires_grad)
                if old in _SOURCES:
                    _SOURCES[replaced[old]] = _SOURCES[old]
            setattr(owner, name, replaced[old])


def load_weights(module: nn.Module, dtype: torch.dtype | None = torch.float32) -> None:
    """Reads every meta parameter from its source. Floats are cast to `dtype`, unless that is None."""

    def read(param: nn.Parameter) -> Tensor:
        tensor = get_weight_source(param).read(...) if param.is_meta else param
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    replace_parameters(module, read)


def allocate(module: nn.Module, device: torch.device | str, dtype: torch.dtype | None = None) -> None:
    """Replaces every parameter by an uninitialised one on `device`, in `dtype` or else in the parameter's own."""
    replace_parameters(module, lambda param: torch.empty_like(param, device=device, dtype=dtype))
