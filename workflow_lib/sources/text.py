"""Reads the lines of a text file, with any line ends and byte-order mark, compressed or not."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from workflow_lib.core import limits
from workflow_lib.core.errors import ShardlineError
from workflow_lib.sources.compression import (
    COMPRESSION_SUFFIXES,
    DecompressionError,
    check_expansion,
    open_decompressed,
)
from workflow_lib.sources.spans import Span

_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a spreadsheet or a zip file. Set `format: xlsx`, or give an archive the suffix .zip",
    b"\xd0\xcf\x11\xe0": "an Office file of the old kind. Save it as .xlsx or as CSV",
    b"PAR1\x15": "a Parquet file. Set `format: parquet`",
}
"""A regex for the start of each kind of binary file that is mistaken for text, with the fix."""
BATCH_CHARS = 1 << 20
_SNIFF_BYTES = 1 << 16
_UNDECODABLE_CHAR = re.compile("[\x00\udc80-\udcff]")


class UnreadableFileError(ShardlineError):
    """A file cannot be read any further. `place` is the file's name, with a line number if one is known."""

    def __init__(self, place: str, message: str) -> None:
        super().__init__(f"{place}: {message}")
        self.place, self.message = place, message


def uncompressed_suffix(name: str | Path) -> str:
    """Returns a name's last suffix in lower case, ignoring compression: `.jsonl` for `a.jsonl.gz`."""
    return next((s for s in reversed(Path(str(name).lower()).suffixes) if s not in COMPRESSION_SUFFIXES), "")


def read_lines(path: Path, name: str, encoding: str, span: Span | None = None) -> Iterator[tuple[int, str]]:
    """Yields a text file's lines with their numbers, from 1, and without line ends. It may be compressed.

    With `span`, it reads only that run of lines. Raises `UnreadableFileError`, which calls the file `name`, at a line
    that is undecodable or too long.
    """
    with path.open("rb") as file:
        if span:
            file.seek(span.start)
            yield from decode_lines(io.BytesIO(file.read(span.stop - span.start)), name, encoding, span.first_line)
        else:
            yield from decode_lines(file, name, encoding)


def decode_lines(file: BinaryIO, name: str, encoding: str, first_line: int = 1) -> Iterator[tuple[int, str]]:
    """Does the same as `read_lines` for an open, seekable binary file."""
    for number, chunk in decode_line_chunks(file, name, encoding, limits.MAX_RECORD_CHARS + len("\r\n"), first_line):
        line = chunk.rstrip("\r\n")
        if len(line) > limits.MAX_RECORD_CHARS:
            raise record_too_long_error(f"{name}:{number}", "Check that its lines end, and split this line.")
        yield number, line


def batch_lines(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
    """Yields consecutive numbered lines in lists of about `BATCH_CHARS`, each with the number of its first line."""
    batch, num_chars, number = list[str](), 0, 0
    try:
        for number, line in lines:
            batch.append(line)
            if (num_chars := num_chars + len(line) + 1) >= BATCH_CHARS:
                yield number - len(batch) + 1, batch
                batch, num_chars = [], 0
    except UnreadableFileError:
        if batch:  # the faults in the lines before are reported too
            yield number - len(batch) + 1, batch
        raise
    if batch:
        yield number - len(batch) + 1, batch


def record_too_long_error(place: str, hint: str) -> UnreadableFileError:
    """Returns the error for a record that starts at `place` and exceeds the size limits."""
    limit = f"{limits.MAX_RECORD_CHARS:,} characters or {limits.MAX_RECORD_LINES:,} lines"
    return UnreadableFileError(place, f"begins a record of more than {limit}. {hint}")


def decode_line_chunks(
    file: BinaryIO, name: str, encoding: str, max_chars: int, first_line: int = 1
) -> Iterator[tuple[int, str]]:
    """Yields each line's number and its text with the line end. A line over `max_chars` comes in several chunks.

    A byte-order mark overrules `encoding`, and is removed.
    """
    number, starts_line = first_line, True
    try:
        check_expansion(file)
        encoding = _detect_encoding(open_decompressed(file).read(_SNIFF_BYTES), name, encoding)
        message = f"is not {encoding} text. Save the file as UTF-8, or set `encoding` (such as cp1252 or gb18030)."
        with io.TextIOWrapper(open_decompressed(file), encoding, errors="surrogateescape", newline="") as text:
            for chunk in _drop_doubled_cr(iter(partial(text.readline, max_chars), "")):
                if ("\0" in chunk or not chunk.isascii()) and (bad := _UNDECODABLE_CHAR.search(chunk)):
                    detail = " This line has a NUL character." if bad[0] == "\0" else ""
                    raise UnreadableFileError(f"{name}:{number}", message + detail)
                # Files joined with `cat` have byte-order marks in the middle too. One that stands alone is a word.
                has_bom = starts_line and chunk[0] == "\ufeff" and (number == 1 or chunk[1:2] not in (" ", "\t"))
                yield number, chunk[1:] if has_bom else chunk
                starts_line = chunk[-1] in "\r\n"
                number += int(starts_line)
    except UnicodeError as error:
        raise UnreadableFileError(f"{name}:{number}", message) from error
    except DecompressionError as error:
        raise UnreadableFileError(f"{name}:{number}", str(error)) from error


def _detect_encoding(start: bytes, name: str, configured: str) -> str:
    for magic, kind in _BINARY_SIGNATURES.items():
        if re.match(magic, start):
            raise UnreadableFileError(name, f"is {kind}.")
    detected = json.detect_encoding(start)  # the standard library's reader of byte-order marks
    encoding = detected.removesuffix("-sig") if detected in ("utf-8-sig", "utf-16", "utf-32") else configured
    if not codecs.lookup(encoding).name.startswith("utf") and _is_non_ascii_utf8(start):
        raise UnreadableFileError(name, f"is UTF-8, but `encoding` is {encoding}. Use UTF-8 for the whole dataset.")
    return encoding


def _drop_doubled_cr(lines: Iterator[str]) -> Iterator[str]:
    """Drops the empty line after each CR CR LF, which Python's csv module writes as a line end on Windows."""
    previous = ""
    for line in lines:
        if not (line == "\r\n" and previous.endswith("\r")):
            yield line
        previous = line


def _is_non_ascii_utf8(start: bytes) -> bool:
    """Detects UTF-8 text, which another encoding would garble silently, since most accept nearly any bytes."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeError:
        return False
