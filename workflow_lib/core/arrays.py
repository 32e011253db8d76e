"""Defines the NumPy array types and helpers that all packages share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
"""Stands for a NumPy array of any dtype."""
SLICE_SIZE = 1 << 20
"""How many elements of a very long array are worked on at a time, so that NumPy's temporary arrays stay small."""


class RaggedArray(NamedTuple):
    """Stores sequences of different lengths as one concatenated array, with the length of each sequence."""

    lengths: tuple[int, ...]
    values: Array
    """All sequences, joined end to end along the first axis."""

    @staticmethod
    def from_sequences(sequences: Sequence[Array]) -> "RaggedArray":
        """Concatenates the sequences. With no sequences, `values` is an empty int64 array."""
        values = np.concatenate(sequences) if sequences else np.empty(0, np.int64)
        return RaggedArray(tuple(map(len, sequences)), values)


def iter_slices(length: int, size: int | None = None) -> Iterator[slice]:
    """Yields consecutive slices of `size`, by default `SLICE_SIZE`, that cover `range(length)`."""
    size = size or SLICE_SIZE
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def concat_lazily(arrays: Iterable[Array], dtype: DTypeLike) -> Array:
    """Concatenates flat arrays as they come, so that no more than one of them is in memory beside the result."""
    buffer = bytearray()
    for array in arrays:
        buffer += np.ascontiguousarray(array, dtype).data
        del array  # before the next one is made
    return np.frombuffer(buffer, dtype)


def concat_arrays(arrays: Iterable[Array], *row_shape: int, dtype: type = np.int64) -> Array:
    """Concatenates arrays whose rows have `row_shape`. There may be no arrays, as on a rank with no samples.

    The result is cast to `dtype`, whatever the arrays' own is. With no arrays, its shape is `(0, *row_shape)`.
    """
    return np.concatenate([np.empty((0, *row_shape), dtype=dtype), *arrays], dtype=dtype)


def find_arrays_with(arrays: Sequence[Array], values: Sequence[int]) -> list[int]:
    """Returns the indices of the arrays that hold any of `values`."""
    positions = np.flatnonzero(np.isin(np.concatenate(arrays) if arrays else [], values))
    indices: list[int] = np.unique(np.cumsum(list(map(len, arrays))).searchsorted(positions, side="right")).tolist()
    return indices
