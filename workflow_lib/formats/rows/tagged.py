"""Rows of words with tags, or of text with spans."""

from collections.abc import Sequence
from contextlib import suppress

from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import TaggedText, sort_spans
from workflow_lib.formats.base import EMPTY_RECORD
from workflow_lib.formats.entities import AnnotationValidator, Mention
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.entity_fields import detect_entity_fields, parse_spans
from workflow_lib.formats.rows.schema import Row, RowError, RowSchema
from workflow_lib.tagging.schemes import SCHEMES, detect_scheme, is_tag


class EntitySchema(RowSchema):
    def __init__(self, rows: Sequence[Row], settings: RowSettings, class_labels: dict[str, list[str]]) -> None:
        self._settings, self._class_labels = settings, class_labels
        self._layout, sentences = detect_entity_fields(rows, settings.fields), []
        for row in rows if self._layout.tags else ():
            with suppress(RowError):  # `read` reports it, at its own line
                sentences.append(list(filter(is_tag, self._read_tags(row))))
        self._scheme = SCHEMES[settings.scheme] if settings.scheme else detect_scheme(sentences)
        self.scheme, self.document_field = self._scheme if self._layout.tags else None, self._layout.document

    def __str__(self) -> str:
        return f"{self._scheme.name} {self._layout}" if self._layout.tags else str(self._layout)

    def get_skip_reason(self, row: Row) -> str | None:
        if row.get("answer") in ("reject", "ignore"):
            return "unaccepted Prodigy record"
        text, entities = row.get(self._layout.text or self._layout.words or ""), self._layout.tags or self._layout.spans
        is_empty = text == [] or (isinstance(text, str) and not text.strip())
        return EMPTY_RECORD if is_empty and not row.get(entities or "") else None

    def parse_row(self, row: Row, place: str, findings: Findings) -> TaggedText | None:
        if self._layout.spans and self._layout.spans not in row:
            findings.warn("no entities given", place, f"has no `{self._layout.spans}`. Read as having no entities.")
        return self._parse_tagged_text(row, place, AnnotationValidator(self._settings, findings))

    def _parse_tagged_text(self, row: Row, place: str, checker: AnnotationValidator) -> TaggedText | None:
        layout = self._layout
        if layout.text:
            if not isinstance(text := row.get(layout.text), str) or not text.strip():
                raise RowError(f"has no text in `{layout.text}`. Add it, or delete the record.")
            given = parse_spans(row.get(layout.spans or ""))
            return checker.parse_char_spans(text, [Mention(span, place, surface) for span, surface, _ in given])
        words = row.get(layout.words or "")
        if not isinstance(words, list) or not words or not all(isinstance(word, str) and word for word in words):
            raise RowError(f"needs a list of words in `{layout.words}`, none of them empty or a bare number.")
        if not layout.tags:
            return self._parse_word_spans(row, words, place, checker)
        if len(tags := self._read_tags(row)) != len(words):
            raise RowError(f"has {len(words)} words but {len(tags)} tags. Give each word one.")
        return checker.parse_tags(words, tags, self._scheme, lambda word: f"{place}, word {word + 1}")

    def _parse_word_spans(
        self, row: Row, words: list[str], place: str, checker: AnnotationValidator
    ) -> TaggedText | None:
        given = list(parse_spans(row.get(self._layout.spans or "")))
        spans, gaps = sort_spans({each.span for each in given}), row.get("gaps")
        is_spacing = isinstance(gaps, list) and all(isinstance(gap, str) and not gap.strip() for gap in gaps)
        text = TaggedText(
            words, spans, [each.span for each in given if not each.well_formed], gaps if is_spacing else None
        )
        if problem := next(text.find_problems(), None):
            raise RowError(f"{problem}. Spans count words from 0, and their end is exclusive.")
        for span, surface, _ in given:
            if surface is not None and "".join(surface.split()) != "".join(text.span_text(span).split()):
                raise RowError(
                    f"has the {span.label} '{surface}', but its words are '{text.span_text(span)}'. Correct it."
                )
        if len(spans) < len(given):
            checker.report_ill_formed(place, "an entity is given twice", "Read once")
        return text if all(checker.check_label(span.label, place) for span in spans) else None

    def _read_tags(self, row: Row) -> list[str]:
        key = self._layout.tags or ""
        if not isinstance(tags := row.get(key), list):
            raise RowError(f"has no list of tags in `{key}`. Give each word one.")
        tags = [int(tag) if isinstance(tag, str) and tag.isdecimal() and len(tag) < 9 else tag for tag in tags]
        if all(isinstance(tag, str) for tag in tags):
            return [self._settings.normalize_tag(tag.strip()) for tag in tags]
        if not (names := self._settings.tag_names or self._class_labels.get(key)):
            raise RowError(f"has tags in `{key}` that are not names. If they are numbers, name them with `tag_names`.")
        for tag in tags:
            if type(tag) is not int or not 0 <= tag < len(names):
                raise RowError(f"has the tag {tag!r}, but the {len(names)} names go from 0 to {len(names) - 1}.")
        return [self._settings.normalize_tag(names[tag]) for tag in tags]
