"""Defines the NumPy array types and helpers that all packages share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""Stands for a NumPy array of any dtype."""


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


def concat_arrays(arrays: Iterable[Array], *row_shape: int, dtype: type = np.int64) -> Array:
    """Concatenates arrays whose rows have `row_shape`. There may be no arrays, as on a rank with no samples.

    The result is cast to `dtype`, whatever the arrays' own is. With no arrays, its shape is `(0, *row_shape)`.
    """
    return np.concatenate([np.empty((0, *row_shape), dtype=dtype), *arrays], dtype=dtype)
