"""The schemas for rows that a model is only applied to: words without tags, and pairs of texts without a label."""

from workflow_lib.core.content import LabelledText
from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import UNKNOWN_LABEL, TaggedText
from workflow_lib.formats.rows import RecordKind
from workflow_lib.formats.rows.entity_fields import ALIASES
from workflow_lib.formats.rows.schema import FieldFinder, Row, RowError, RowSchema, as_text, is_blank, lowercase_keys


def find_unlabelled_schema(fields: FieldFinder, kind: RecordKind) -> RowSchema | None:
    """Returns the schema for words or for a pair, or None if the usual schema of that kind of record serves."""
    if kind == "text" and fields.find("text_pair"):
        return _PairSchema(fields)
    names = [fields.configured.words.strip().lower()] if fields.configured.words else ALIASES["words"]
    for name in names if kind == "entities" else ():
        values = (lowercase_keys(row).get(name) for row in fields.rows)
        if any(isinstance(words, list) and words and isinstance(words[0], str) for words in values):
            return _WordsSchema(fields, name)
    return None


class _WordsSchema(RowSchema):
    def __init__(self, fields: FieldFinder, name: str) -> None:
        self._field, self.document_field = name, fields.find("document")

    def __str__(self) -> str:
        return f"unlabelled words in `{self._field}`"

    def parse_row(self, row: Row, place: str, findings: Findings) -> TaggedText:
        words = lowercase_keys(row).get(self._field)
        if not (words and isinstance(words, list) and all(isinstance(word, str) and word for word in words)):
            raise RowError(f"needs a list of words in `{self._field}`, none of them empty, null or a bare number.")
        return TaggedText(words, [], [])


class _PairSchema(RowSchema):
    def __init__(self, fields: FieldFinder) -> None:
        self._first, self._second = fields.require("text"), fields.require("text_pair")
        self.document_field = fields.find("document")

    def __str__(self) -> str:
        return f"unlabelled pairs in `{self._first}` and `{self._second}`"

    def parse_row(self, row: Row, place: str, findings: Findings) -> LabelledText:
        row = lowercase_keys(row)
        second = None if is_blank(row.get(self._second)) else as_text(row[self._second], self._second)
        return LabelledText(as_text(row.get(self._first), self._first), second, UNKNOWN_LABEL)
