"""Runs torch code on fake tensors, which have shapes but no values, and counts the memory that real ones would take."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.library import _scoped_library
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MAX_REAL_ELEMENTS = 1 << 22
"""Indices and masks of up to this size are really computed, since the shapes of other tensors may depend on them."""
_INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)

aten = torch.ops.aten


class MemoryTracker(TorchDispatchMode):
    """Counts the bytes of the live tensors, and keeps the peak of each interval between calls to `start_interval`.

    torch's `MemTracker` is not used, since it keeps peaks only by module, and runs no code that reads a tensor's value.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = 0
        self.peaks = [0]
        """The most bytes that were live at once, in each interval so far."""
        self._sizes: dict[int, int] = {}
        self._is_paused = False

    def start_interval(self) -> None:
        """Adds an entry to `peaks`."""
        self.peaks.append(self.live_bytes)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Makes new tensors fake, except for small indices and masks, and counts them."""
        resize, infer_shapes = UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

        def tracked_resize(storage: UntypedStorage, size: int) -> None:  # FSDP frees gathered weights this way
            resize(storage, size)
            self._track(storage)

        def untracked_infer_shapes(*args: Any) -> Any:  # DTensor does it on whole tensors, which no rank really holds
            with patch.object(self, "_is_paused", True):
                return infer_shapes(*args)

        with (
            patch.object(UntypedStorage, "resize_", tracked_resize),
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", untracked_infer_shapes),
            FakeTensorMode(allow_non_fake_inputs=True),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused or func is torch.ops.prim.device.default:
            return func(*args, **kwargs or {})
        if DTensor in types:
            return NotImplemented  # DTensor then calls this method again, with the local shards
        result = _run_operator(func, args, kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                self._track(tensor.untyped_storage())
        return result

    def _track(self, storage: UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._release, key)
        self.live_bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peaks[-1] = max(self.peaks[-1], self.live_bytes)

    def _release(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)


def _run_operator(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator on fake tensors, or really if it only derives indices or masks from real tensors."""
    inputs = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    if not any(isinstance(tensor, FakeTensor) for tensor in inputs):
        with suppress(DataDependentOutputException, DynamicOutputShapeException):
            result = func(*args, **kwargs)
            outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            if not outputs or any(out.dtype not in _INDEX_DTYPES or out.numel() > MAX_REAL_ELEMENTS for out in outputs):
                return result
        with unset_fake_temporarily():
            return func(*args, **kwargs)
    if func is aten._local_scalar_dense.default and args[0].constant is None:
        if args[0].is_floating_point():  # a loss or a norm
            return 1.0
        if args[0].dtype == torch.bool:  # a test for a rare case, such as an overflow
            return False
    if func is aten.index.Tensor:
        return func(args[0], [part for index in args[1] for part in _mask_to_indices(index)])
    if func is aten._grouped_mm.default:  # torch's fake kernel takes only bf16
        left, right, offsets = args[:3]
        return left.new_empty(*([len(offsets)] if right.ndim == 2 else []), len(left), right.shape[-1])
    if func is torch.ops._c10d_functional.wait_tensor.default:  # torch's fake kernel makes a copy
        return args[0]
    return func(*args, **kwargs)


def _mask_to_indices(index: Tensor | None) -> Sequence[Tensor | None]:
    if index is None or index.dtype != torch.bool or isinstance(index, FakeTensor):
        return [index]
    with unset_fake_temporarily():
        return index.nonzero(as_tuple=True)


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Makes attention and dropout on fake CPU tensors keep what they keep on a GPU for the backward pass."""
    with _scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _memory_efficient_attention, "AutogradCPU")
        library.impl("dropout", _dropout_with_boolean_mask, "AutogradCPU")
        yield


def _dropout_with_boolean_mask(states: Tensor, probability: float, train: bool) -> Tensor:
    return torch.native_dropout(states, probability, train)[0] if train and probability else states


def _memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
    bias = None if mask is None else mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    output: Tensor = aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]
    return output
