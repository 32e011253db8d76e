"""NumPy arrays, as every layer passes them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def join(arrays: Iterable[Array], *row: int, dtype: type = np.int64) -> Array:
    """Also of no arrays, for a rank with no samples."""
    return np.concatenate([np.empty((0, *row), dtype=dtype), *arrays], dtype=dtype)
