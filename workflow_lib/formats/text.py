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
    start = file.read(4)
    file.seek(0)
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            raise UnreadableFile(name, f"is a {kind} file. Unpack it, or save it as plain text.")
    encoding = next((marked for mark, marked in _MARKS.items() if start.startswith(mark)), encoding)
    advice = f"is not {encoding} text. Save the file as UTF-8, or set `encoding` (such as cp1252 or gb18030)."
    number = 0
    try:
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, start=1):
                if _UNDECODED.search(line):
                    raise UnreadableFile(f"{name}:{number}", advice)
                # Files joined with `cat` have marks in the middle too. A lone one is a word.
                if line[0] == "\ufeff" and (number == 1 or line[1:2] not in (" ", "\t")):
                    line = line[1:]
                yield number, line.removesuffix("\n")
    except UnicodeError as error:
        raise UnreadableFile(f"{name}:{number + 1}", advice) from error
