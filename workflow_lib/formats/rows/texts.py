"""The schemas for rows of plain text, of labelled text, and of inputs with a target.

A schema turns each row of a file into one kind of record.
"""

import re
from typing import Any

from workflow_lib.core.content import Example, LabelledText, PlainText
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import EMPTY_RECORD, TextFields
from workflow_lib.formats.rows import RowSettings, schema
from workflow_lib.formats.rows.schema import FieldFinder, Row, RowError, as_list, as_text, is_blank, lowercase_keys

_INTEGER_AS_FLOAT = re.compile(r"^(-?\d+)\.0+$")
"""pandas writes 1.0 for 1 in a column that has a missing value."""
_LIST_AS_TEXT = re.compile(r"""\[["'].*["']\]""")


class PlainTextSchema(schema.RowSchema):
    """Reads one field of each row as a document. A row whose text is only white space is skipped.

    `document_field` is the field that holds the id of a row's document, or None if the rows have none.
    """

    def __init__(self, fields: FieldFinder) -> None:
        self._text_field, self.document_field = fields.require("text"), fields.find("document")
        self._unused_note = fields.describe_unused(self._text_field, self.document_field)
        texts = fields.list_spellings(self._text_field)
        documents = fields.list_spellings(self.document_field) if self.document_field else []
        if len(texts) == 1 and len(documents) <= 1 and texts != documents:
            has_integer_ids = all(isinstance(value, int) for value in fields.values("document"))
            self.text_fields = TextFields(texts[0], next(iter(documents), None), has_integer_ids)

    def __str__(self) -> str:
        return f"plain text in `{self._text_field}`{self._unused_note}"

    def get_skip_reason(self, row: Row) -> str | None:
        """Returns the name under which a row with blank text is counted and skipped, or None for any other row."""
        text = self._get_text(row)
        return EMPTY_RECORD if isinstance(text, str) and not text.strip() else None

    def parse_row(self, row: Row, place: str, findings: Findings) -> PlainText:
        """Returns the text field as a `PlainText`. Raises `RowError` if it is missing or is not a scalar."""
        return PlainText(as_text(self._get_text(row), self._text_field))

    def _get_text(self, row: Row) -> Any:
        if self.text_fields and self.text_fields.text in row:
            return row[self.text_fields.text]
        return lowercase_keys(row).get(self._text_field)


class LabelledTextSchema(schema.RowSchema):
    """Reads a text, or a pair of texts, with one class label. Numeric labels are named if the names are known.

    `document_field` is the field that holds the id of a row's document, or None if the rows have none.
    """

    def __init__(self, fields: FieldFinder, settings: RowSettings, class_labels: dict[str, list[str]]) -> None:
        self._text_field, self._label_field = fields.require("text"), fields.require("label")
        self._pair_field, self.document_field = fields.find("text_pair"), fields.find("document")
        if not self._pair_field and fields.find("prompt"):  # as in QNLI: a question, and a sentence that may answer it
            self._text_field, self._pair_field = fields.require("prompt"), self._text_field
        self._label_names = settings.tag_names or lowercase_keys(class_labels).get(self._label_field)
        self._allowed_labels = settings.labels
        # The second text may first appear after the rows that were used for detection.
        self._pair_candidates = [self._pair_field] if self._pair_field else fields.candidate_names("text_pair")
        used = (self._text_field, self._pair_field, self._label_field, self.document_field)
        self._unused_note = fields.describe_unused(*used)

    def __str__(self) -> str:
        pair = f" and `{self._pair_field}`" if self._pair_field else ""
        return f"labels in `{self._label_field}`, text in `{self._text_field}`{pair}{self._unused_note}"

    def parse_row(self, row: Row, place: str, findings: Findings) -> LabelledText:
        """Returns the row's text or pair with its label. Raises `RowError` for a missing text or a bad label."""
        row, allowed, pair_field = lowercase_keys(row), self._allowed_labels, self._pair_field or "text_pair"
        label = row.get(self._label_field)
        label = label[0] if isinstance(label, list) and len(label) == 1 else label  # as doccano and Prodigy write it
        label = _INTEGER_AS_FLOAT.sub(r"\1", as_text(label, self._label_field).strip())
        label = schema.resolve_label_name(label, self._label_names)
        if allowed is not None and label not in allowed:
            raise RowError(f"has the label '{label}', which is not among `labels`. {did_you_mean(label, allowed)}")
        pair = next((row[name] for name in self._pair_candidates if name in row), None)
        if isinstance(pair, str) and is_blank(pair):
            findings.warn("half a pair", place, f"has nothing in `{pair_field}`. Read as one text.")
        text_pair = None if is_blank(pair) else as_text(pair, pair_field)
        return LabelledText(as_text(row.get(self._text_field), self._text_field), text_pair, label)


class InputTargetSchema(schema.RowSchema):
    """Reads one or more target texts from one field, and every other textual field as a named input."""

    def __init__(self, fields: FieldFinder) -> None:
        self._target_field = fields.find("target") or fields.find("response") or fields.require("target")
        self.document_field = fields.find("document")
        """The field that holds the document's id, which is not an input, or None if the rows have none."""
        self._input_fields = [key for key in fields.keys if key not in (self._target_field, self.document_field)]

    def __str__(self) -> str:
        return f"targets in `{self._target_field}`, inputs in {', '.join(f'`{name}`' for name in self._input_fields)}"

    def parse_row(self, row: Row, place: str, findings: Findings) -> Example:
        """Returns the row's inputs and targets. Raises `RowError` if a target is blank, or if every input is."""
        row, field = lowercase_keys(row), self._target_field
        answers = row.get(field)
        if isinstance(answers, str) and _LIST_AS_TEXT.fullmatch(answers):
            message = f"has what looks like a list in `{field}`, read as one text. For several targets, use JSON."
            findings.warn("list as text", place, message)
        answers = list(map(_get_answer_text, answers)) if isinstance(answers, list) else _get_answer_text(answers)
        targets = [as_text(answer, field) for answer in as_list(answers) or [None]]  # an empty list is an error
        names = [name for name in row if name not in (field, self.document_field) and _is_textual(row[name])]
        inputs = {name: _as_input(row[name], name) for name in names}
        if not any(inputs.values()):
            raise RowError(f"has nothing but its `{field}`. Add the input, or delete the record.")
        return Example(inputs, targets)


def _get_answer_text(answer: Any) -> Any:
    """Unwraps SQuAD's answers, which are dicts with a `text` and an offset."""
    return answer.get("text", answer) if isinstance(answer, dict) else answer


def _is_textual(value: Any) -> bool:
    return all(isinstance(item, str | int | float | None) for item in as_list(value))


def _as_input(value: Any, name: str) -> str | list[str]:
    if isinstance(value, list):
        return [as_text(item, name) for item in value if not is_blank(item)]
    return "" if is_blank(value) else as_text(value, name)
