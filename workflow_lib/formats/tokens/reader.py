"""Finds each document of a tokenized corpus. Its line is its number, from 1."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import TokenRun
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import EMPTY, Entry, Parsed, Reader
from workflow_lib.shards.indexed import open_index
from workflow_lib.sources.text import UnreadableFile

Bounds = tuple[int, int]


class TokenReader(Reader[Bounds]):
    dtype: str

    @abstractmethod
    def documents(self) -> Iterator[Bounds]:
        """Counted in tokens. Raises ValueError for an index that makes no sense."""

    def entries(self) -> Iterator[Entry[Bounds]]:
        reached = 0
        try:
            for number, (start, end) in enumerate(self.documents(), start=1):
                if not reached <= start <= end <= len(self._ids):
                    raise ValueError(f"document {number:,} is at {start:,} to {end:,} of its {len(self._ids):,} ids")
                reached = end
                if start == end:
                    self.counts[EMPTY] += 1
                else:
                    yield Entry(number, (start, end))
            if reached and reached != len(self._ids):
                raise ValueError(f"the documents end at {reached:,} of its {len(self._ids):,} ids")
        except (ValueError, EOFError) as error:
            message = f"does not fit its index: {error}. Check that both are whole, and of one corpus and dtype."
            raise UnreadableFile(self.name, message) from None

    def parse(self, entry: Entry[Bounds], findings: Findings) -> Parsed:
        start, end = entry.raw
        digest = hashlib.blake2b(self._ids[start:end].astype("<i8").tobytes(), digest_size=8).hexdigest()
        return Parsed(TokenRun(start, end - start, self.dtype, digest), {})

    def describe(self) -> str:
        return f"{self.dtype} token ids"

    @cached_property
    def _ids(self) -> Array:
        return np.asarray(np.memmap(self.path, self.dtype, mode="r"))


class MegatronReader(TokenReader):
    def documents(self) -> Iterator[Bounds]:
        """A document's sequences, such as its sentences, are joined."""
        index = open_index(self.path.with_suffix(".idx"))
        self.dtype, width = index.dtype, np.dtype(index.dtype).itemsize
        end = 0
        for first, stop in zip(index.documents[:-1], index.documents[1:], strict=True):
            start = int(index.starts[first]) // width if first < stop else end
            yield start, (end := start + int(index.lengths[first:stop].sum(dtype=np.int64)))


class MmapReader(TokenReader):
    def __init__(self, path: Path, name: str, dtype: str) -> None:
        super().__init__(path, name)
        self.dtype = dtype

    def documents(self) -> Iterator[Bounds]:
        try:
            bounds = np.lib.format.open_memmap(self.path.with_suffix(".npy"), mode="r")
        except OSError:
            raise
        except Exception as error:  # a damaged header fails in Python's tokenizer
            raise ValueError(f"the index is no whole .npy array ({error})") from None
        if bounds.shape[1:] != (2,) or bounds.dtype.kind not in "iu":
            raise ValueError(f"the index is {bounds.dtype} {bounds.shape}, not two whole numbers a document")
        return ((int(start), int(end)) for start, end in bounds)
