"""Rows of plain text, of labelled text, and of inputs with a target."""

import re
from typing import Any

from workflow_lib.core.content import Example, LabelledText, PlainText
from workflow_lib.core.errors import suggest
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import EMPTY
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.shape import FieldFinder, Row, RowError, Shape, as_text, is_blank, label_name, lowered

_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0+$")
"""pandas writes 1.0 for 1 in a column with a gap."""
_LIST_AS_TEXT = re.compile(r"""\[["'].*["']\]""")


class TextShape(Shape):
    def __init__(self, fields: FieldFinder) -> None:
        self._text, self.document = fields.require("text"), fields.find("document")
        self._unread = fields.unread(self._text, self.document)

    def __str__(self) -> str:
        return f"plain text in `{self._text}`{self._unread}"

    def reason_to_pass(self, row: Row) -> str | None:
        return EMPTY if isinstance(text := lowered(row).get(self._text), str) and not text.strip() else None

    def read(self, row: Row, place: str, findings: Findings) -> PlainText:
        return PlainText(as_text(lowered(row).get(self._text), self._text))


class LabelShape(Shape):
    def __init__(self, fields: FieldFinder, settings: RowSettings, class_labels: dict[str, list[str]]) -> None:
        self._text, self._label = fields.require("text"), fields.require("label")
        self._pair, self.document = fields.find("text_pair"), fields.find("document")
        if not self._pair and fields.find("prompt"):  # as in QNLI: a question, and a sentence that may answer it
            self._text, self._pair = fields.require("prompt"), self._text
        self._names = settings.tag_names or lowered(class_labels).get(self._label)
        self._allowed = settings.labels
        self._pair_names = [self._pair] if self._pair else fields.names("text_pair")  # it may first appear later
        self._unread = fields.unread(self._text, self._pair, self._label, self.document)

    def __str__(self) -> str:
        pair = f" and `{self._pair}`" if self._pair else ""
        return f"labels in `{self._label}`, text in `{self._text}`{pair}{self._unread}"

    def read(self, row: Row, place: str, findings: Findings) -> LabelledText:
        row = lowered(row)
        label = as_text(row.get(self._label), self._label).strip()
        label = whole[1] if (whole := _WHOLE_NUMBER.match(label)) else label
        pair = next((row[name] for name in self._pair_names if name in row), None)
        label = label_name(label, self._names)
        if self._allowed is not None and label not in self._allowed:
            raise RowError(f"has the label '{label}', which is not among `labels`. {suggest(label, self._allowed)}")
        if isinstance(pair, str) and is_blank(pair):
            findings.warn("half a pair", place, f"has nothing in `{self._pair or 'text_pair'}`. Read as one text.")
        second = None if is_blank(pair) else as_text(pair, self._pair or "text_pair")
        return LabelledText(as_text(row.get(self._text), self._text), second, label)


class ExampleShape(Shape):
    def __init__(self, fields: FieldFinder) -> None:
        self._target = fields.find("target") or fields.find("response") or fields.require("target")
        self.document = fields.find("document")
        self._inputs = [key for key in fields.keys if key not in (self._target, self.document)]

    def __str__(self) -> str:
        return f"targets in `{self._target}`, inputs in {', '.join(f'`{name}`' for name in self._inputs)}"

    def read(self, row: Row, place: str, findings: Findings) -> Example:
        row = lowered(row)
        given = row.get(self._target)
        if isinstance(given, str) and _LIST_AS_TEXT.fullmatch(given):
            message = (
                f"has what looks like a list in `{self._target}`, read as one text. For several targets, use JSON."
            )
            findings.warn("list as text", place, message)
        given = list(map(_answer_text, given)) if isinstance(given, list) else _answer_text(given)
        targets = [
            as_text(target, self._target) for target in (given if isinstance(given, list) and given else [given])
        ]
        inputs = {
            name: _as_input(value, name)
            for name, value in row.items()
            if name not in (self._target, self.document) and _is_textual(value)
        }
        if not any(inputs.values()):
            raise RowError(f"has nothing but its `{self._target}`. Add the input, or delete the record.")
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
