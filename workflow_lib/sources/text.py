"""Lines of a text file, as editors and spreadsheets on any system save them, compressed or not."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from workflow_lib.core import limits
from workflow_lib.core.errors import ShardlineError
from workflow_lib.sources import compression

_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a zip file or a spreadsheet. Unpack it, or save it as CSV",
    b"\xfd7zXZ": "an xz file. Unpack it, or use gzip or zstd",
    b"BZh91AY": "a bzip2 file. Unpack it, or use gzip or zstd",
    b"PAR1\x15": "a Parquet file. Set `format: parquet`",
}
_SNIFF_BYTES = 1 << 16
_UNDECODABLE_CHAR = re.compile("[\x00\udc80-\udcff]")


class UnreadableFileError(ShardlineError):
    def __init__(self, place: str, message: str) -> None:
        super().__init__(f"{place}: {message}")
        self.place = place
        self.message = message


def uncompressed_suffix(name: str | Path) -> str:
    """That of `a.jsonl.gz` is `.jsonl`."""
    return next(
        (s for s in reversed(Path(str(name).lower()).suffixes) if s not in compression.COMPRESSION_SUFFIXES), ""
    )


def read_lines(path: Path, name: str, encoding: str) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        yield from decode_lines(file, name, encoding)


def decode_lines(file: BinaryIO, name: str, encoding: str) -> Iterator[tuple[int, str]]:
    """Numbered from 1, without line ends."""
    for number, piece in decode_line_chunks(file, name, encoding, limits.MAX_RECORD_CHARS + len("\r\n")):
        if len(line := piece.rstrip("\r\n")) > limits.MAX_RECORD_CHARS:
            raise record_too_long_error(f"{name}:{number}", "Check that its lines end, and cut this one up.")
        yield number, line


def record_too_long_error(place: str, hint: str) -> UnreadableFileError:
    most = f"{limits.MAX_RECORD_CHARS:,} characters or {limits.MAX_RECORD_LINES:,} lines"
    return UnreadableFileError(place, f"begins a record of more than {most}. {hint}")


def decode_line_chunks(file: BinaryIO, name: str, encoding: str, max_chars: int) -> Iterator[tuple[int, str]]:
    """Lines with their ends, in pieces where they exceed `limit`. A byte-order mark overrules `encoding`."""
    number, starts_line = 1, True
    try:
        encoding = _detect_encoding(compression.open_decompressed(file).read(_SNIFF_BYTES), name, encoding)
        advice = f"is not {encoding} text. Save the file as UTF-8, or set `encoding` (such as cp1252 or gb18030)."
        with io.TextIOWrapper(
            compression.open_decompressed(file), encoding, errors="surrogateescape", newline=""
        ) as text:
            for piece in _drop_doubled_cr(iter(partial(text.readline, max_chars), "")):
                if ("\0" in piece or not piece.isascii()) and (odd := _UNDECODABLE_CHAR.search(piece)):
                    raise UnreadableFileError(
                        f"{name}:{number}", advice + " It has a NUL character." * (odd[0] == "\0")
                    )
                # Files joined with `cat` have marks in the middle too. A lone one is a word.
                is_marked = starts_line and piece[0] == "\ufeff" and (number == 1 or piece[1:2] not in (" ", "\t"))
                yield number, piece[is_marked:]
                number += (starts_line := piece[-1] in "\r\n")
    except UnicodeError as error:
        raise UnreadableFileError(f"{name}:{number}", advice) from error
    except compression.DecompressionError as error:
        raise UnreadableFileError(f"{name}:{number}", str(error)) from error


def _detect_encoding(start: bytes, name: str, configured: str) -> str:
    for magic, kind in _BINARY_SIGNATURES.items():
        if start.startswith(magic):
            raise UnreadableFileError(name, f"is {kind}.")
    marked = json.detect_encoding(start)  # the standard library's reader of byte-order marks
    encoding = marked.removesuffix("-sig") if marked in ("utf-8-sig", "utf-16", "utf-32") else configured
    if not codecs.lookup(encoding).name.startswith("utf") and _is_non_ascii_utf8(start):
        raise UnreadableFileError(
            name, f"is UTF-8, but `encoding` is {encoding}. Save all its dataset's files as UTF-8."
        )
    return encoding


def _drop_doubled_cr(lines: Iterator[str]) -> Iterator[str]:
    """On Windows, Python's csv module ends one line with CR CR LF."""
    previous = ""
    for line in lines:
        if not (line == "\r\n" and previous.endswith("\r")):
            yield line
        previous = line


def _is_non_ascii_utf8(start: bytes) -> bool:
    """Other encodings decode nearly any bytes, and would garble it in silence."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeError:
        return False
