"""The schema for rows of named entities: words with tags, words with spans, or running text with character spans."""

from collections.abc import Sequence
from contextlib import suppress

from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import TaggedText, sort_spans
from workflow_lib.formats.base import EMPTY_RECORD
from workflow_lib.formats.entities import AnnotationValidator
from workflow_lib.formats.offsets import Mention, infer_file_unit
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.entity_fields import detect_entity_fields, is_unaccepted, parse_spans
from workflow_lib.formats.rows.schema import Row, RowError, RowSchema, as_list
from workflow_lib.tagging.schemes import SCHEMES, detect_scheme, is_tag


class EntitySchema(RowSchema):
    """Reads each row as a `TaggedText`. The fields and the tag scheme are detected from `rows`, a file's first rows.

    `scheme` is the configured or detected tag scheme, such as BIO, or None if the rows give spans and not tags.
    `document_field` is the field that holds the id of a row's document, or None if the rows have none.
    """

    def __init__(self, rows: Sequence[Row], settings: RowSettings, class_labels: dict[str, list[str]]) -> None:
        self._settings, self._class_labels = settings, class_labels
        self._fields = detect_entity_fields(rows, settings.fields)
        self.document_field = self._fields.document
        if self._fields.tags:
            sentences = []
            for row in rows:
                with suppress(RowError):  # `parse_row` reports the error later, at the row's line
                    sentences.append(list(filter(is_tag, self._read_tags(row))))
            self.scheme = SCHEMES[settings.scheme] if settings.scheme else detect_scheme(sentences)
        texts = []
        for row in rows if self._fields.text else ():
            with suppress(RowError):
                texts.append(self._read_mentions(row, ""))
        self._offset_unit = infer_file_unit(texts)

    def __str__(self) -> str:
        unit = ", offsets in UTF-16 units" if (self._settings.offsets or self._offset_unit) == "utf16" else ""
        return f"{self.scheme.name} {self._fields}" if self.scheme else f"{self._fields}{unit}"

    def get_skip_reason(self, row: Row) -> str | None:
        """Returns the name under which to count and skip an empty row, or one that Prodigy did not accept, or None."""
        if is_unaccepted(row):
            return "unaccepted Prodigy record"
        text = row.get(self._fields.text or self._fields.words or "")
        is_empty = text == [] or (isinstance(text, str) and not text.strip())
        return EMPTY_RECORD if is_empty and not row.get(self._fields.tags or self._fields.spans or "") else None

    def parse_row(self, row: Row, place: str, findings: Findings) -> TaggedText | None:
        """Returns the row's words and entities. A bad row raises `RowError`, or adds to `findings` and gives None."""
        fields, validator = self._fields, AnnotationValidator(self._settings, findings)
        if fields.spans and fields.spans not in row:
            findings.warn("no entities given", place, f"has no `{fields.spans}`. Read as having no entities.")
        if num_unaccepted := sum(map(is_unaccepted, as_list(row.get(fields.spans or "")))):
            findings.warn("unaccepted span", place, f"has {num_unaccepted} of its spans rejected or ignored. Left out.")
        if fields.text:
            text, mentions = self._read_mentions(row, place)
            return validator.parse_offsets(text, mentions, self._settings.offsets, self._offset_unit)
        words = row.get(fields.words or "")
        if (
            not isinstance(words, list)
            or not words
            or not all(isinstance(word, str) and (word or self.scheme) for word in words)
        ):
            raise RowError(f"needs a list of words in `{fields.words}`, none of them null or a bare number.")
        if not self.scheme:
            tagged = self._parse_word_spans(row, words, place, validator)
            return tagged if all(validator.check_label(span.label, place) for span in tagged.spans) else None
        tags = self._read_tags(row)
        if len(tags) != len(words):
            raise RowError(f"has {len(words)} words but {len(tags)} tags. Give each word one tag.")
        return validator.parse_tags(words, tags, self.scheme, lambda index: f"{place}, word {index + 1}")

    def _read_mentions(self, row: Row, place: str) -> tuple[str, list[Mention]]:
        if not isinstance(text := row.get(self._fields.text or ""), str) or not text.strip():
            raise RowError(f"has no text in `{self._fields.text}`. Add the text, or delete the record.")
        # Label Studio spells a line break in an entity's text as a backslash and an n.
        return text, [
            Mention(span, place, surface.replace("\\n", "\n") if surface and surface not in text else surface)
            for span, surface, _ in parse_spans(row.get(self._fields.spans or ""))
        ]

    def _parse_word_spans(self, row: Row, words: list[str], place: str, validator: AnnotationValidator) -> TaggedText:
        raw_spans, gaps = list(parse_spans(row.get(self._fields.spans or ""))), row.get("gaps")
        has_gaps = isinstance(gaps, list) and all(isinstance(gap, str) and not gap.strip() for gap in gaps)
        ill_formed = [raw.span for raw in raw_spans if not raw.well_formed]
        text = TaggedText(words, sort_spans({raw.span for raw in raw_spans}), ill_formed, gaps if has_gaps else None)
        if problem := next(text.find_problems(), None):
            raise RowError(f"{problem}. Spans count words from 0, and their end is exclusive.")
        for span, surface, _ in raw_spans:
            if surface is not None and "".join(surface.split()) != "".join(text.span_text(span).split()):
                raise RowError(f"has the {span.label} '{surface}', but its words are '{text.span_text(span)}'. Fix it.")
        if len(text.spans) < len(raw_spans):
            validator.report_ill_formed(place, "an entity is given twice", "Read once")
        return text

    def _read_tags(self, row: Row) -> list[str]:
        """Returns a row's tags as names, looking numbers up in `tag_names` or in the field's `ClassLabel`."""
        key = self._fields.tags or ""
        if not isinstance(tags := row.get(key), list):
            raise RowError(f"has no list of tags in `{key}`. Give each word one tag.")
        tags = [int(tag) if isinstance(tag, str) and tag.isdecimal() and len(tag) < 9 else tag for tag in tags]
        if all(isinstance(tag, str) for tag in tags):
            return [self._settings.normalize_tag(tag.strip()) for tag in tags]
        if not (names := self._settings.tag_names or self._class_labels.get(key)):
            raise RowError(f"has tags in `{key}` that are not names. If they are numbers, name them with `tag_names`.")
        for tag in tags:
            if type(tag) is not int or not 0 <= tag < len(names) or not names[tag]:
                raise RowError(f"has the tag {tag!r}, but the {len(names)} names go from 0 to {len(names) - 1}.")
        return [self._settings.normalize_tag(names[tag]) for tag in tags]
