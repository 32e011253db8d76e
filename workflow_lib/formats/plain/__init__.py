"""The `text` format: plain text with one document per line, paragraph or file."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from workflow_lib.core.content import PlainText
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import FORMATS, Entry, Parsed, Reader, TextFileSettings
from workflow_lib.formats.record_limits import RecordSizeLimiter
from workflow_lib.sources.text import batch_lines, read_lines


@FORMATS.register("text")
class PlainTextSettings(TextFileSettings):
    """The settings of a dataset of plain text files."""

    record: Literal["line", "paragraph", "file"] = "line"
    """The unit of text that makes one document. A paragraph ends at a blank line."""

    @property
    def span_lines(self) -> int | None:
        """Only a file with a document on each line is cut."""
        return self._get_utf8_span_lines() if self.record == "line" else None

    def reader(self, path: Path, name: str) -> Reader[Any]:
        """Returns a reader for the text file at `path`, which messages call `name`."""
        return PlainTextReader(path, name, self)


class PlainTextReader(Reader[str]):
    """Reads each line, each paragraph or the whole file as one record, and skips blank ones."""

    def __init__(self, path: Path, name: str, settings: PlainTextSettings) -> None:
        super().__init__(path, name)
        self._unit, self._encoding = settings.record, settings.encoding

    def entries(self) -> Iterator[Entry[Any]]:
        """Yields the text of each record that is not blank, with the number of its first line."""
        if self._unit == "line":
            lines = read_lines(self.path, self.name, self._encoding, self.span)
            if self.may_yield_columns:
                from workflow_lib.formats.text_columns import read_text_lines

                yield from (Entry(first, read_text_lines(first, batch)) for first, batch in batch_lines(lines))
            else:
                yield from (Entry(number, line) for number, line in lines if line.strip())
            return
        limiter = RecordSizeLimiter(self.path, self.name, self._encoding, "Split the text, or set `record: line`.")
        for _, group in groupby(limiter, key=lambda line: self._unit == "paragraph" and not line[1].strip()):
            numbers, texts = zip(*group, strict=True)
            limiter.begin_record()
            if (text := "\n".join(texts)).strip():
                yield Entry(numbers[0], text.strip("\n"))

    def read_head(self) -> int:
        """Returns 0, since there is nothing to detect."""
        return 0

    def parse(self, entry: Entry[str], findings: Findings) -> Parsed:
        """Returns the entry's text unchanged, as a `PlainText` without metadata. It never adds to `findings`."""
        return Parsed(PlainText(entry.raw), {})

    def describe(self) -> str:
        """Returns a phrase for messages, which says whether a document is a line, a paragraph or a file."""
        return f"plain text, a document a {self._unit}"
