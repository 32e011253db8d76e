"""Hashes a raw file, and in the same pass cuts it into spans: runs of lines, or of a Parquet file's row groups.

A cut depends only on what comes before it, so appending to a file changes only its last span.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from workflow_lib.sources.compression import open_decompressed

MAX_SPAN_BYTES = 256_000_000
"""A span of long lines ends at the first line end after this many bytes, since a job holds a span in memory."""
_BLOCK_BYTES = 1 << 20
_DIGEST_CHARS = 32
_NOT_BY_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)|[^\0]*\0")
"""Matches the start of a JSON array, of indented JSON, and of UTF-16 or binary data."""


class Span(NamedTuple):
    """Locates consecutive lines of a file. In a Parquet file, they are the rows of whole row groups."""

    first_line: int
    """The number of the first line, from 1."""
    num_lines: int
    start: int
    stop: int
    """The byte after the span's last."""
    digest: str


_Cuts = Iterator[tuple[bytes, int]]
"""Yields all of a file's bytes in order. Bytes that end a span come with its number of lines, and others with 0."""


def cut_file(path: Path, lines_per_span: int, on_read: Callable[[int], object] = int) -> tuple[str, list[Span]]:
    """Returns a file's SHA-256 and its spans. A file that is short, compressed or not made of lines has none."""
    whole, spans, position, start, line = hashlib.sha256(), list[Span](), 0, 0, 1
    with path.open("rb") as file:
        schema, ends = _list_row_group_ends(file, lines_per_span)
        is_compressed = open_decompressed(file) is not file
        file.seek(0)
        digest = hashlib.sha256(schema)
        for data, num_lines in _cut_at(file, ends) if schema or is_compressed else _cut_lines(file, lines_per_span):
            whole.update(data)
            digest.update(data)
            on_read(len(data))
            position += len(data)
            if num_lines:
                spans.append(Span(line, num_lines, start, position, digest.hexdigest()[:_DIGEST_CHARS]))
                digest, start, line = hashlib.sha256(schema), position, line + num_lines
    return whole.hexdigest(), spans if len(spans) > 1 and start == position else []


def _cut_lines(file: BinaryIO, lines_per_span: int) -> _Cuts:
    """Stops cutting, so that no span ends the file, where the lines cannot be counted by their line feeds."""
    num_lines, size, ends_line = 0, 0, True
    while block := file.read(_BLOCK_BYTES):
        is_first = file.tell() == len(block)
        block += file.read(1) if block.endswith(b"\r") else b""
        if (is_first and _NOT_BY_LINE.match(block)) or (b"\r" in block and block.count(b"\r") > block.count(b"\r\n")):
            yield block, 0
            yield from _cut_at(file, [])
            return
        line_ends, start = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1, 0
        while len(line_ends):
            count = min(lines_per_span - num_lines, int(line_ends.searchsorted(start + MAX_SPAN_BYTES - size)) + 1)
            if count > len(line_ends):
                break
            yield block[start : line_ends[count - 1]], num_lines + count
            start, line_ends, num_lines, size = int(line_ends[count - 1]), line_ends[count:], 0, 0
        num_lines, size, ends_line = num_lines + len(line_ends), size + len(block) - start, block.endswith(b"\n")
        yield block[start:], 0
    yield b"", num_lines + (not ends_line)


def _cut_at(file: BinaryIO, ends: list[tuple[int, int]]) -> _Cuts:
    """`ends` has the byte at which each span stops, and its number of lines."""
    for stop, num_lines in ends:
        while block := file.read(min(_BLOCK_BYTES, stop - file.tell())):
            yield block, 0
        yield b"", num_lines
    while block := file.read(_BLOCK_BYTES):
        yield block, 0


def _list_row_group_ends(file: BinaryIO, min_rows: int) -> tuple[bytes, list[tuple[int, int]]]:
    """Returns a Parquet file's schema, which decides how every row is read, and the ends of its spans.

    Both are empty for any other file, and for a damaged one, which its reader reports.
    """
    if file.read(4) != b"PAR1":
        return b"", []
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(file)
        groups = list(map(table.metadata.row_group, range(table.num_row_groups)))
        starts = [group.column(0).dictionary_page_offset or group.column(0).data_page_offset for group in groups]
    except (ArrowException, OSError, ValueError, IndexError):
        return b"", []
    ends, rows, stops = [], 0, [*starts[1:], file.seek(0, 2)]
    for group, stop in zip(groups, stops, strict=False):
        rows += group.num_rows
        if rows >= min_rows or stop == stops[-1]:
            ends.append((stop, rows))
            rows = 0
    # Only `datasets` keeps anything in the metadata that is read. pandas keeps the number of rows there.
    features = (table.schema_arrow.metadata or {}).get(b"huggingface", b"")
    schema = table.schema_arrow.remove_metadata().serialize().to_pybytes() + features
    return schema, ends if stops == sorted(stops) else []
