"""Plain text."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from workflow_lib.core.content import PlainText
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import FORMATS, Entry, Parsed, Reader, TextFileSettings
from workflow_lib.formats.record_limits import RecordSizeLimiter
from workflow_lib.sources.text import read_lines


@FORMATS.register("text")
class PlainTextSettings(TextFileSettings):
    record: Literal["line", "paragraph", "file"] = "line"
    """What one document is. Paragraphs end at a blank line."""

    def reader(self, path: Path, name: str) -> Reader[Any]:
        return PlainTextReader(path, name, self)


class PlainTextReader(Reader[str]):
    def __init__(self, path: Path, name: str, settings: PlainTextSettings) -> None:
        super().__init__(path, name)
        self._settings = settings

    def entries(self) -> Iterator[Entry[str]]:
        lines = read_lines(self.path, self.name, self._settings.encoding)
        meter = RecordSizeLimiter(lines, self.name, "Cut it up, or set `record: line`.")
        keys = {"line": lambda line: line[0], "paragraph": lambda line: not line[1].strip(), "file": lambda line: 0}
        for _, group in groupby(lines if self._settings.record == "line" else meter, keys[self._settings.record]):
            numbers, texts = zip(*group, strict=True)
            meter.begin_record()
            if (text := "\n".join(texts)).strip():
                yield Entry(numbers[0], text.strip("\n"))

    def parse(self, entry: Entry[str], findings: Findings) -> Parsed:
        return Parsed(PlainText(entry.raw), {})

    def describe(self) -> str:
        return f"plain text, a document a {self._settings.record}"
