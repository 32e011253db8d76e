"""From rows with named fields to tagged text, wherever the rows come from."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from workflow_lib.core.findings import Findings
from workflow_lib.core.records import TaggedText, in_order
from workflow_lib.formats.base import DOCUMENT, EMPTY, Entry, Parsed, Reader
from workflow_lib.formats.entities import SENTENCES_FOR_DETECTION, GoldChecker, Mention
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.layouts import Layout, Row, RowError, detect_layout, read_spans
from workflow_lib.formats.text import UnreadableFile
from workflow_lib.tagging.schemes import SCHEMES, Scheme, detect_scheme, is_tag

_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRow(NamedTuple):
    """In place of a row that could not be decoded."""

    message: str


class RowReader(Reader[Any]):
    _layout: Layout
    _scheme: Scheme

    def __init__(self, path: Path, name: str, settings: RowSettings) -> None:
        super().__init__(path, name)
        self.settings = settings
        self.class_labels: dict[str, list[str]] = {}
        """By field: the names of its numbers, where the file gives them."""

    @abstractmethod
    def rows(self) -> Iterator[Entry[Any]]: ...

    def entries(self) -> Iterator[Entry[Any]]:
        rows = (Entry(entry.line, _as_fields(entry.raw)) for entry in self.rows())
        if first := list(islice(rows, SENTENCES_FOR_DETECTION)):
            try:
                self._detect([entry.raw for entry in first])
            except RowError as error:
                raise UnreadableFile(f"{self.name}:{first[0].line}", str(error)) from None
            for entry in chain(first, rows):
                if reason := self._reason_to_pass(entry.raw):
                    self.counts[reason] += 1
                else:
                    yield entry

    def parse(self, entry: Entry[Any], findings: Findings) -> Parsed | None:
        row, place, layout = entry.raw, f"{self.name}:{entry.line}", self._layout
        try:
            if isinstance(row, BadRow):
                raise RowError(row.message)
            if layout.spans and layout.spans not in row:
                findings.warn("no entities given", place, f"has no `{layout.spans}`. Read as having no entities.")
            text = self._content(row, place, GoldChecker(self.settings, findings))
            if text and _SURROGATE.search("".join([*text.words, *text.labels])):
                raise RowError("holds half of a character (a lone surrogate, such as \\ud83d). Remove it.")
        except RowError as error:
            findings.error("bad record", place, str(error))
            return None
        return Parsed(text, {**row, DOCUMENT: row.get(layout.document)}) if text else None

    def describe(self) -> str:
        return f"{self._scheme.name} {self._layout}" if self._layout.tags else str(self._layout)

    def _reason_to_pass(self, row: Row | BadRow) -> str | None:
        if isinstance(row, BadRow):
            return None
        if row.get("answer") in ("reject", "ignore"):
            return "unaccepted Prodigy record"
        text, entities = row.get(self._layout.text or self._layout.words or ""), self._layout.tags or self._layout.spans
        is_empty = text == [] or (isinstance(text, str) and not text.strip())
        return EMPTY if is_empty and not row.get(entities or "") else None

    def _detect(self, first: list[Any]) -> None:
        if not (rows := [row for row in first if not isinstance(row, BadRow)]):
            raise RowError(first[0].message)
        self._layout, sentences = detect_layout(rows, self.settings.fields), []
        for row in rows if self._layout.tags else ():
            with suppress(RowError):  # `parse` reports it, at its own line
                sentences.append(list(filter(is_tag, self._tags(row))))
        self._scheme = SCHEMES[self.settings.scheme] if self.settings.scheme else detect_scheme(sentences)
        self.scheme = self._scheme if self._layout.tags else None

    def _content(self, row: Row, place: str, checker: GoldChecker) -> TaggedText | None:
        layout = self._layout
        if layout.text:
            if not isinstance(text := row.get(layout.text), str) or not text.strip():
                raise RowError(f"has no text in `{layout.text}`. Add it, or delete the record.")
            given = read_spans(row.get(layout.spans or ""))
            return checker.from_characters(text, [Mention(span, place, surface) for span, surface, _ in given])
        words = row.get(layout.words or "")
        if not isinstance(words, list) or not words or not all(isinstance(word, str) and word for word in words):
            raise RowError(f"needs a list of words in `{layout.words}`, none of them empty or a bare number.")
        if not layout.tags:
            return self._from_word_spans(row, words, place, checker)
        if len(tags := self._tags(row)) != len(words):
            raise RowError(f"has {len(words)} words but {len(tags)} tags. Give each word one.")
        return checker.from_tags(words, tags, self._scheme, lambda word: f"{place}, word {word + 1}")

    def _from_word_spans(self, row: Row, words: list[str], place: str, checker: GoldChecker) -> TaggedText | None:
        given = list(read_spans(row.get(self._layout.spans or "")))
        spans, gaps = in_order({each.span for each in given}), row.get("gaps")
        is_spacing = isinstance(gaps, list) and all(isinstance(gap, str) and not gap.strip() for gap in gaps)
        text = TaggedText(
            words, spans, [each.span for each in given if not each.well_formed], gaps if is_spacing else None
        )
        if problem := next(text.problems(), None):
            raise RowError(f"{problem}. Spans count words from 0, and their end is exclusive.")
        for span, surface, _ in given:
            if surface is not None and "".join(surface.split()) != "".join(text.surface(span).split()):
                raise RowError(
                    f"has the {span.label} '{surface}', but its words are '{text.surface(span)}'. Correct it."
                )
        if len(spans) < len(given):
            checker.ill_formed(place, "an entity is given twice", "Read once")
        return text if all(checker.is_known_label(span.label, place) for span in spans) else None

    def _tags(self, row: Row) -> list[str]:
        key = self._layout.tags or ""
        if not isinstance(tags := row.get(key), list):
            raise RowError(f"has no list of tags in `{key}`. Give each word one.")
        tags = [int(tag) if isinstance(tag, str) and tag.isdecimal() and len(tag) < 9 else tag for tag in tags]
        if all(isinstance(tag, str) for tag in tags):
            return [self.settings.spelled_out(tag.strip()) for tag in tags]
        if not (names := self.settings.tag_names or self.class_labels.get(key)):
            raise RowError(f"has tags in `{key}` that are not names. If they are numbers, name them with `tag_names`.")
        for tag in tags:
            if type(tag) is not int or not 0 <= tag < len(names):
                raise RowError(f"has the tag {tag!r}, but the {len(names)} names go from 0 to {len(names) - 1}.")
        return [self.settings.spelled_out(names[tag]) for tag in tags]


def _as_fields(row: Any) -> Any:
    match row:
        case BadRow() | dict():
            return row
        case [str(text), dict(annotations)]:  # spaCy's training tuples
            return {"text": text, **annotations}
    return BadRow(f"is {str(row)[:60]!r}, not a record with fields such as `text` or `tokens`.")
