"""Rows of plain text, of labelled text, and of inputs with a target."""

import re
from typing import Any

from workflow_lib.core.content import Example, LabelledText, PlainText
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import EMPTY_RECORD
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.schema import (
    FieldFinder,
    Row,
    RowError,
    RowSchema,
    as_text,
    is_blank,
    lowercase_keys,
    resolve_label_name,
)

_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0+$")
"""pandas writes 1.0 for 1 in a column with a gap."""
_LIST_AS_TEXT = re.compile(r"""\[["'].*["']\]""")


class PlainTextSchema(RowSchema):
    def __init__(self, fields: FieldFinder) -> None:
        self._text_field, self.document_field = fields.require("text"), fields.find("document")
        self._unused_note = fields.describe_unused(self._text_field, self.document_field)

    def __str__(self) -> str:
        return f"plain text in `{self._text_field}`{self._unused_note}"

    def get_skip_reason(self, row: Row) -> str | None:
        return (
            EMPTY_RECORD
            if isinstance(text := lowercase_keys(row).get(self._text_field), str) and not text.strip()
            else None
        )

    def parse_row(self, row: Row, place: str, findings: Findings) -> PlainText:
        return PlainText(as_text(lowercase_keys(row).get(self._text_field), self._text_field))


class LabelledTextSchema(RowSchema):
    def __init__(self, fields: FieldFinder, settings: RowSettings, class_labels: dict[str, list[str]]) -> None:
        self._text_field, self._label_field = fields.require("text"), fields.require("label")
        self._pair_field, self.document_field = fields.find("text_pair"), fields.find("document")
        if not self._pair_field and fields.find("prompt"):  # as in QNLI: a question, and a sentence that may answer it
            self._text_field, self._pair_field = fields.require("prompt"), self._text_field
        self._label_names = settings.tag_names or lowercase_keys(class_labels).get(self._label_field)
        self._allowed_labels = settings.labels
        self._pair_names = (
            [self._pair_field] if self._pair_field else fields.candidate_names("text_pair")
        )  # it may first appear later
        self._unused_note = fields.describe_unused(
            self._text_field, self._pair_field, self._label_field, self.document_field
        )

    def __str__(self) -> str:
        pair = f" and `{self._pair_field}`" if self._pair_field else ""
        return f"labels in `{self._label_field}`, text in `{self._text_field}`{pair}{self._unused_note}"

    def parse_row(self, row: Row, place: str, findings: Findings) -> LabelledText:
        row = lowercase_keys(row)
        label = as_text(row.get(self._label_field), self._label_field).strip()
        label = whole[1] if (whole := _WHOLE_NUMBER.match(label)) else label
        pair = next((row[name] for name in self._pair_names if name in row), None)
        label = resolve_label_name(label, self._label_names)
        if self._allowed_labels is not None and label not in self._allowed_labels:
            raise RowError(
                f"has the label '{label}', which is not among `labels`. {did_you_mean(label, self._allowed_labels)}"
            )
        if isinstance(pair, str) and is_blank(pair):
            findings.warn(
                "half a pair", place, f"has nothing in `{self._pair_field or 'text_pair'}`. Read as one text."
            )
        second = None if is_blank(pair) else as_text(pair, self._pair_field or "text_pair")
        return LabelledText(as_text(row.get(self._text_field), self._text_field), second, label)


class InputTargetSchema(RowSchema):
    def __init__(self, fields: FieldFinder) -> None:
        self._target_field = fields.find("target") or fields.find("response") or fields.require("target")
        self.document_field = fields.find("document")
        self._input_fields = [key for key in fields.keys if key not in (self._target_field, self.document_field)]

    def __str__(self) -> str:
        return f"targets in `{self._target_field}`, inputs in {', '.join(f'`{name}`' for name in self._input_fields)}"

    def parse_row(self, row: Row, place: str, findings: Findings) -> Example:
        row = lowercase_keys(row)
        given = row.get(self._target_field)
        if isinstance(given, str) and _LIST_AS_TEXT.fullmatch(given):
            message = f"has what looks like a list in `{self._target_field}`, read as one text. For several targets, use JSON."
            findings.warn("list as text", place, message)
        given = list(map(_answer_text, given)) if isinstance(given, list) else _answer_text(given)
        targets = [
            as_text(target, self._target_field) for target in (given if isinstance(given, list) and given else [given])
        ]
        inputs = {
            name: _as_input(value, name)
            for name, value in row.items()
            if name not in (self._target_field, self.document_field) and _is_textual(value)
        }
        if not any(inputs.values()):
            raise RowError(f"has nothing but its `{self._target_field}`. Add the input, or delete the record.")
        return Example(inputs, targets)


def _answer_text(answer: Any) -> Any:
    """SQuAD's have a `text` beside their offset."""
    return answer.get("text", answer) if isinstance(answer, dict) else answer


def _is_textual(value: Any) -> bool:
    return all(isinstance(item, str | int | float | None) for item in (value if isinstance(value, list) else [value]))


def _as_input(value: Any, name: str) -> str | list[str]:
    if isinstance(value, list):
        return [as_text(item, name) for item in value if not is_blank(item)]
    return "" if is_blank(value) else as_text(value, name)
