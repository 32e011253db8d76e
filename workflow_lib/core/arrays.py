"""NumPy arrays, as every layer passes them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class RaggedArray(NamedTuple):
    """Sequences of any lengths, back to back."""

    lengths: tuple[int, ...]
    values: Array

    @staticmethod
    def from_sequences(sequences: Sequence[Array]) -> "RaggedArray":
        return RaggedArray(
            tuple(map(len, sequences)), np.concatenate(sequences) if sequences else np.empty(0, np.int64)
        )


def concat_arrays(arrays: Iterable[Array], *row_shape: int, dtype: type = np.int64) -> Array:
    """Also of no arrays, for a rank with no samples."""
    return np.concatenate([np.empty((0, *row_shape), dtype=dtype), *arrays], dtype=dtype)
