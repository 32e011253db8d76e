"""The `pubtator` format: for each article a title and an abstract, and then a line for each entity."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import Span
from workflow_lib.formats.base import DOCUMENT_KEY, FORMATS, Entry, Parsed, Reader
from workflow_lib.formats.entities import AnnotationValidator, SpanSettings
from workflow_lib.formats.offsets import Mention
from workflow_lib.formats.record_limits import RecordSizeLimiter

PASSAGE_LINE = re.compile(r"([^|\t]+)\|([a-z])\|(.*)")
"""Matches the article's id, `t` for a title or `a` for an abstract, and the text."""
_ENTITY_LINE = re.compile(r"([^\t]+)\t([0-9]{1,9})\t([0-9]{1,9})\t([^\t]*)\t([^\t]*\S[^\t]*)(?:\t.*)?")
_RELATION_LINE = re.compile(r"[^\t]+\t[A-Za-z][^\t]*\t.+")

Lines = list[tuple[int, str]]
"""One article's lines, each after its number."""


@FORMATS.register("pubtator")
class PubtatorSettings(SpanSettings):
    """The settings of a dataset of PubTator files."""

    def reader(self, path: Path, name: str) -> Reader[Any]:
        """Returns a reader for the file at `path`, which messages call `name`."""
        return PubtatorReader(path, name, self)


class PubtatorReader(Reader[Lines]):
    """Reads each article as one record, whose text is its passages joined by one space. Relations are only counted."""

    def __init__(self, path: Path, name: str, settings: PubtatorSettings) -> None:
        super().__init__(path, name)
        self._settings = settings

    def entries(self) -> Iterator[Entry[Lines]]:
        """Yields each article's lines. An article starts at its title, with or without a blank line before it."""
        limiter = RecordSizeLimiter(self.path, self.name, self._settings.encoding, "Start each article with `ID|t|`.")
        lines: Lines = []
        for number, line in limiter:
            passage = PASSAGE_LINE.match(line)
            if lines and passage and passage[2] == "t":
                yield Entry(lines[0][0], lines)
                lines = []
                limiter.begin_record()
            if not passage and _RELATION_LINE.fullmatch(line):
                self.counts["relation"] += 1
            elif line.strip():
                lines.append((number, line))
        if lines:
            yield Entry(lines[0][0], lines)

    def parse(self, entry: Entry[Lines], findings: Findings) -> Parsed | None:
        """Returns an article's words and entities, with its id as its document, or None after adding an error."""
        passages, mentions, article = list[str](), list[Mention](), None
        for number, line in entry.raw:
            place, match = f"{self.name}:{number}", PASSAGE_LINE.match(line) or _ENTITY_LINE.fullmatch(line)
            if not match or match[1].strip() != (article := article or match[1].strip()):
                forms = "`ID|t|title`, `ID|a|abstract`, or ID, start, end, text and type separated by tabs"
                findings.error("bad record", place, f"is no line of the article that it stands in. Write {forms}.")
                return None
            if match.re is PASSAGE_LINE:
                passages.append(match[3])
            else:
                mentions.append(Mention(Span(match[5].strip(), int(match[2]), int(match[3])), place, match[4]))
        if not (text := " ".join(passages)).strip():
            findings.error("bad record", self.place(entry), "has no title or abstract. Add one, or delete the article.")
            return None
        # The NCBI disease corpus has spaces in an entity's text where the article has quotation marks.
        mentions = [
            mention._replace(surface=covered) if covered.replace('"', " ") == mention.surface else mention
            for mention in mentions
            for covered in [text[mention.span.start : mention.span.end]]
        ]
        tagged = AnnotationValidator(self._settings, findings).parse_offsets(text, mentions, self._settings.offsets)
        return Parsed(tagged, {DOCUMENT_KEY: article}) if tagged else None

    def describe(self) -> str:
        """Returns a fixed phrase that names the format, for messages."""
        return "PubTator, a record an article"
