"""Keeps very long flat arrays in temporary files, so that a job holds only the parts that it is working on.

A mapped page counts as the job's memory from its first use until it is released. A function here therefore releases
what it has gone through. Only an array that is indexed at random becomes resident as a whole.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from workflow_lib.core import arrays
from workflow_lib.core.arrays import Array, iter_slices
from workflow_lib.core.errors import ShardlineError

MAX_SLICES_IN_MEMORY = 16
"""An array of up to this many slices gets no file."""


def concat_to_disk(parts: Iterable[Array], dtype: DTypeLike) -> Array:
    """Concatenates flat arrays as they come. A long result is a writable memory map of a file that has no name."""
    limit = MAX_SLICES_IN_MEMORY * arrays.SLICE_SIZE * np.dtype(dtype).itemsize
    with tempfile.SpooledTemporaryFile(limit) as file:
        for part in parts:
            for span in iter_spans(part):
                try:
                    file.write(np.ascontiguousarray(part[span], dtype).data)
                    file.flush()
                except OSError as error:
                    fix = "Point TMPDIR, or Snakemake's `tmpdir` resource, at a folder with more room."
                    raise ShardlineError(f"{tempfile.gettempdir()}: {error.strerror}. {fix}") from None
            del part  # before the next one is made
        if file.tell() > limit:
            return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)
        file.seek(0)
        return np.frombuffer(bytearray(file.read()), dtype)


def move_to_disk(members: Iterable[Array], dtype: DTypeLike) -> list[Array]:
    """Returns the arrays as parts of one `concat_to_disk`, since many short ones can fill the memory too."""
    ends = [0]

    def iter_members() -> Iterator[Array]:
        for member in members:
            ends.append(ends[-1] + len(member))
            yield member
            del member  # before the next one is made

    return np.split(concat_to_disk(iter_members(), dtype), ends[1:-1])


def release(*values: Array) -> None:
    """Takes memory-mapped arrays out of the process's memory. They keep their values, and other arrays are ignored."""
    for array in values:
        owner: Any = array
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)


def iter_spans(array: Array, *others: Array) -> Iterator[slice]:
    """Yields the slices that cover `array`. After each, it releases that array and the others."""
    for span in iter_slices(len(array)):
        yield span
        release(array, *others)


def iter_parts(array: Array) -> Iterator[Array]:
    """Yields an array a slice at a time, and releases it after each."""
    return (array[span] for span in iter_spans(array))


def gather(values: Array, indices: Array) -> Array:
    """Returns `values[indices]`, on disk if it is long."""
    gathered = concat_to_disk((values[part] for part in iter_parts(indices)), values.dtype)
    release(values)
    return gathered


def add_counts(counts: Array, indices: Array) -> None:
    """Adds to each element of `counts`, in place, how often `indices` holds its index."""
    for part in iter_parts(indices):
        np.add.at(counts, part, counts.dtype.type(1))
    release(counts)
