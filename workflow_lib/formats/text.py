"""Lines of a text file, as editors and spreadsheets on any system save them."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from workflow_lib.core.errors import ShardlineError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or spreadsheet", b"\x28\xb5\x2f\xfd": "zstd"}
_SAMPLED_BYTES = 1 << 16
_UNDECODED = re.compile("[\x00\udc80-\udcff]")


class UnreadableFile(ShardlineError):
    def __init__(self, place: str, message: str) -> None:
        super().__init__(f"{place}: {message}")
        self.place = place
        self.message = message


def read_lines(path: Path, name: str, encoding: str) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        yield from decode_lines(file, name, encoding)


def decode_lines(file: BinaryIO, name: str, encoding: str) -> Iterator[tuple[int, str]]:
    """Numbered from 1, without line ends. A byte-order mark overrules `encoding`."""
    start = file.read(_SAMPLED_BYTES)
    file.seek(0)
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            raise UnreadableFile(name, f"is a {kind} file. Unpack it, or save it as plain text.")
    encoding = next((marked for mark, marked in _MARKS.items() if start.startswith(mark)), encoding)
    if not codecs.lookup(encoding).name.startswith("utf") and _is_surely_utf8(start):
        raise UnreadableFile(name, f"is UTF-8, but `encoding` is {encoding}. Save all its dataset's files as UTF-8.")
    advice = f"is not {encoding} text. Save the file as UTF-8, or set `encoding` (such as cp1252 or gb18030)."
    number = 0
    try:
        with io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="") as lines:
            for number, line in enumerate(_without_doubled_returns(lines), start=1):
                if _UNDECODED.search(line):
                    raise UnreadableFile(f"{name}:{number}", advice)
                # Files joined with `cat` have marks in the middle too. A lone one is a word.
                if line[0] == "\ufeff" and (number == 1 or line[1:2] not in (" ", "\t")):
                    line = line[1:]
                yield number, line.rstrip("\r\n")
    except UnicodeError as error:
        raise UnreadableFile(f"{name}:{number + 1}", advice) from error


def _without_doubled_returns(lines: Iterator[str]) -> Iterator[str]:
    """On Windows, Python's csv module ends one line with CR CR LF."""
    previous = ""
    for line in lines:
        if not (line == "\r\n" and previous.endswith("\r")):
            yield line
        previous = line


def _is_surely_utf8(start: bytes) -> bool:
    """Other encodings decode nearly any bytes, and would garble it in silence."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeError:
        return False
