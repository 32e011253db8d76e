"""Ragged integer arrays in Megatron's `.bin`/`.idx` layout, one document a sequence."""

import struct
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from workflow_lib.core.files import atomic_file

HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, dtype code, sequences, documents + 1. The lengths follow it."""
LENGTH_DTYPE = np.dtype("<i4")

_MAGIC = b"MMIDIDX\x00\x00"
_DTYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def token_dtype(vocabulary: int) -> str:
    return "uint16" if vocabulary < 65_500 else "int32"


def write_indexed(prefix: Path, sequences: Sequence[Sequence[int]], dtype: str) -> None:
    count = len(sequences)
    lengths = np.fromiter(map(len, sequences), dtype=LENGTH_DTYPE, count=count)
    values = np.fromiter(chain.from_iterable(sequences), dtype=dtype)
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * values.itemsize
    with atomic_file(Path(f"{prefix}.bin")) as file:
        file.write(values.tobytes())
    with atomic_file(Path(f"{prefix}.idx")) as file:
        file.write(HEADER.pack(_MAGIC, 1, _DTYPE_CODES[dtype], count, count + 1))
        file.write(lengths.tobytes() + starts.tobytes() + np.arange(count + 1, dtype="<i8").tobytes())
