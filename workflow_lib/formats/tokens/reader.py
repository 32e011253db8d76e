"""Finds each document of a tokenized corpus. Its line is its number, from 1."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import TokenizedDocument
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import EMPTY_RECORD, Entry, Parsed, Reader
from workflow_lib.shards.indexed import read_megatron_index
from workflow_lib.sources.text import UnreadableFileError

TokenRange = tuple[int, int]


class TokenReader(Reader[TokenRange]):
    dtype: str

    @abstractmethod
    def iter_document_ranges(self) -> Iterator[TokenRange]:
        """Counted in tokens. Raises ValueError for an index that makes no sense."""

    def entries(self) -> Iterator[Entry[TokenRange]]:
        reached = 0
        try:
            for number, (start, end) in enumerate(self.iter_document_ranges(), start=1):
                if not reached <= start <= end <= len(self._token_ids):
                    raise ValueError(
                        f"document {number:,} is at {start:,} to {end:,} of its {len(self._token_ids):,} ids"
                    )
                reached = end
                if start == end:
                    self.counts[EMPTY_RECORD] += 1
                else:
                    yield Entry(number, (start, end))
            if reached and reached != len(self._token_ids):
                raise ValueError(f"the documents end at {reached:,} of its {len(self._token_ids):,} ids")
        except (ValueError, EOFError) as error:
            message = f"does not fit its index: {error}. Check that both are whole, and of one corpus and dtype."
            raise UnreadableFileError(self.name, message) from None

    def parse(self, entry: Entry[TokenRange], findings: Findings) -> Parsed:
        start, end = entry.raw
        digest = hashlib.blake2b(self._token_ids[start:end].astype("<i8").tobytes(), digest_size=8).hexdigest()
        return Parsed(TokenizedDocument(start, end - start, self.dtype, digest), {})

    def describe(self) -> str:
        return f"{self.dtype} token ids"

    @cached_property
    def _token_ids(self) -> Array:
        return np.asarray(np.memmap(self.path, self.dtype, mode="r"))


class MegatronReader(TokenReader):
    def iter_document_ranges(self) -> Iterator[TokenRange]:
        """A document's sequences, such as its sentences, are joined."""
        index = read_megatron_index(self.path.with_suffix(".idx"))
        self.dtype, width = index.dtype, np.dtype(index.dtype).itemsize
        end = 0
        for first, stop in zip(index.document_indices[:-1], index.document_indices[1:], strict=True):
            start = int(index.byte_offsets[first]) // width if first < stop else end
            yield start, (end := start + int(index.lengths[first:stop].sum(dtype=np.int64)))


class MmapReader(TokenReader):
    def __init__(self, path: Path, name: str, dtype: str) -> None:
        super().__init__(path, name)
        self.dtype = dtype

    def iter_document_ranges(self) -> Iterator[TokenRange]:
        try:
            bounds = np.lib.format.open_memmap(self.path.with_suffix(".npy"), mode="r")
        except OSError:
            raise
        except Exception as error:  # a damaged header fails in Python's tokenizer
            raise ValueError(f"the index is no whole .npy array ({error})") from None
        if bounds.shape[1:] != (2,) or bounds.dtype.kind not in "iu":
            raise ValueError(f"the index is {bounds.dtype} {bounds.shape}, not two whole numbers a document")
        return ((int(start), int(end)) for start, end in bounds)
