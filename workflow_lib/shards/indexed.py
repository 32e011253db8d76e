"""Reads and writes ragged arrays in Megatron's `.bin`/`.idx` layout."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.files import atomic_file

INDEX_HEADER = struct.Struct("<9sQBQQ")
"""The header of an `.idx`: magic, version, dtype code, number of sequences, number of documents + 1."""
LENGTH_DTYPE = np.dtype("<i4")
"""The dtype of the sequences' lengths, which follow the header."""

_MAGIC = b"MMIDIDX\x00\x00"
_DTYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


class MegatronIndex(NamedTuple):
    """Holds the contents of an `.idx` file."""

    dtype: str
    """The NumPy dtype of the token ids in the `.bin` file."""
    lengths: NDArray[Any]
    """The number of tokens in each sequence."""
    byte_offsets: NDArray[Any]
    """The byte at which each sequence starts in the `.bin` file."""
    document_indices: NDArray[Any]
    """The first sequence of each document, and then the number of sequences."""


def choose_token_dtype(vocab_size: int) -> str:
    """Returns the dtype in which Megatron stores the token ids of a vocabulary of this size."""
    return "uint16" if vocab_size < 65_500 else "int32"


def read_megatron_index(path: Path) -> MegatronIndex:
    """Maps an `.idx` file into memory. Raises ValueError unless it is a complete index of integer sequences."""
    raw = np.asarray(np.memmap(path, mode="r"))
    if len(raw) < INDEX_HEADER.size or bytes(raw[: len(_MAGIC)]) != _MAGIC:
        raise ValueError(f"{path.name} is not Megatron's memory-mapped index")
    _, version, code, sequences, bounds = INDEX_HEADER.unpack(bytes(raw[: INDEX_HEADER.size]))
    dtype = next((name for name, known in _DTYPE_CODES.items() if known == code and "int" in name), None)
    if version != 1 or dtype is None:
        raise ValueError(f"{path.name} has version {version} and dtype code {code}, not 1 and that of an integer")
    ends = np.cumsum([INDEX_HEADER.size, 4 * sequences, 8 * sequences, 8 * bounds]).tolist()
    if len(raw) < ends[-1]:
        raise ValueError(f"{path.name} is cut short")
    _, lengths, starts, documents, _ = np.split(raw, ends)
    index = MegatronIndex(dtype, lengths.view(LENGTH_DTYPE), starts.view("<i8"), documents.view("<i8"))
    if not bounds or (index.document_indices[0], index.document_indices[-1]) != (0, sequences):
        raise ValueError(f"the documents of {path.name} do not cover its {sequences:,} sequences")
    return index


def write_indexed_dataset(prefix: Path, sequences: Sequence[Any], dtype: str, write_values: bool = True) -> list[Path]:
    """Writes `PREFIX.idx` and, if `write_values`, `PREFIX.bin`, with a document per sequence. Returns the paths."""
    count, data, index = len(sequences), Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    lengths = np.fromiter(map(len, sequences), dtype=LENGTH_DTYPE, count=count)
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    if write_values:
        with atomic_file(data) as file:
            file.writelines(np.asarray(sequence, dtype=dtype).tobytes() for sequence in sequences)
    with atomic_file(index) as file:
        file.write(INDEX_HEADER.pack(_MAGIC, 1, _DTYPE_CODES[dtype], count, count + 1))
        file.write(lengths.tobytes() + starts.tobytes() + np.arange(count + 1, dtype="<i8").tobytes())
    return [data, index] if write_values else [index]
