"""NumPy arrays, as every layer passes them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Ragged(NamedTuple):
    """Sequences of any lengths, back to back."""

    sizes: tuple[int, ...]
    values: Array

    @staticmethod
    def of(sequences: Sequence[Array]) -> "Ragged":
        return Ragged(tuple(map(len, sequences)), np.concatenate(sequences) if sequences else np.empty(0, np.int64))


def join(arrays: Iterable[Array], *row: int, dtype: type = np.int64) -> Array:
    """Also of no arrays, for a rank with no samples."""
    return np.concatenate([np.empty((0, *row), dtype=dtype), *arrays], dtype=dtype)
