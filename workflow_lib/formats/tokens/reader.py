"""Readers that locate each document of a tokenized corpus. A record's `line` is the document's number, from 1."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import TokenizedDocument
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import EMPTY_RECORD, Entry, Parsed, Reader
from workflow_lib.shards.indexed import read_megatron_index
from workflow_lib.sources.text import UnreadableFileError

TokenRange = tuple[int, int]
"""A document's start and exclusive end in the `.bin` file, counted in tokens."""


class TokenReader(Reader[TokenRange]):
    """Checks a `.bin` file against its index. Each record holds a document's position and digest, not its tokens.

    `name` is the file's name in messages, and `counts` tallies the empty documents, which are skipped.
    """

    dtype: str
    """The NumPy dtype of the token ids. For Megatron it is set once the index has been read."""

    @abstractmethod
    def iter_document_ranges(self) -> Iterator[TokenRange]:
        """Yields each document's range from the index. Raises ValueError if the index is malformed."""

    def entries(self) -> Iterator[Entry[TokenRange]]:
        """Yields each non-empty document's token range. Raises `UnreadableFileError` if the index does not fit."""
        last_end = 0
        try:
            for number, (start, end) in enumerate(self.iter_document_ranges(), start=1):
                if not last_end <= start <= end <= len(self._tokens):
                    raise ValueError(f"document {number:,} is at {start:,} to {end:,} of {len(self._tokens):,} ids")
                last_end = end
                if start == end:
                    self.counts[EMPTY_RECORD] += 1
                else:
                    yield Entry(number, (start, end))
            if last_end and last_end != len(self._tokens):
                raise ValueError(f"the documents end at {last_end:,} of {len(self._tokens):,} ids")
        except (ValueError, EOFError) as error:
            message = f"does not fit its index: {error}. Check that both files are complete, of one corpus and dtype."
            raise UnreadableFileError(self.name, message) from None

    def parse(self, entry: Entry[TokenRange], findings: Findings) -> Parsed:
        """Returns the document's start, length and dtype, and a digest of its ids that does not depend on the dtype."""
        start, end = entry.raw
        digest = hashlib.blake2b(self._tokens[start:end].astype("<i8").tobytes(), digest_size=8).hexdigest()
        return Parsed(TokenizedDocument(start, end - start, self.dtype, digest), {})

    def describe(self) -> str:
        """Returns a phrase for messages, such as "uint16 token ids"."""
        return f"{self.dtype} token ids"

    @cached_property
    def _tokens(self) -> Array:
        return np.asarray(np.memmap(self.path, self.dtype, mode="r"))


class MegatronReader(TokenReader):
    """Reads a corpus with Megatron's `.idx` index. A document's sequences, such as its sentences, are joined."""

    def iter_document_ranges(self) -> Iterator[TokenRange]:
        """Sets `dtype` from the `.idx` file, and yields each document's start and end, in tokens."""
        index, end = read_megatron_index(self.path.with_suffix(".idx")), 0
        self.dtype, itemsize = index.dtype, np.dtype(index.dtype).itemsize
        for first, stop in pairwise(index.document_indices):
            start = int(index.byte_offsets[first]) // itemsize if first < stop else end
            end = start + int(index.lengths[first:stop].sum(dtype=np.int64))
            yield start, end


class MmapReader(TokenReader):
    """Reads a corpus whose index is a `.npy` array with a start and an end for each document."""

    def __init__(self, path: Path, name: str, dtype: str) -> None:
        super().__init__(path, name)
        self.dtype = dtype

    def iter_document_ranges(self) -> Iterator[TokenRange]:
        """Returns the start and end in each row of the `.npy` file. Raises ValueError if the file is malformed."""
        try:
            ranges = np.lib.format.open_memmap(self.path.with_suffix(".npy"), mode="r")
        except OSError:
            raise
        except Exception as error:  # a damaged header fails in Python's tokenizer
            raise ValueError(f"the index is not a whole .npy array ({error})") from None
        if ranges.shape[1:] != (2,) or ranges.dtype.kind not in "iu":
            raise ValueError(f"the index is {ranges.dtype} {ranges.shape}, not two integers for each document")
        return ((int(start), int(end)) for start, end in ranges)
