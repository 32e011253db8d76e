"""Rows of plain text, of labelled text, and of inputs with a target."""

from typing import Any

from workflow_lib.core.content import Example, LabelledText, PlainText
from workflow_lib.core.errors import suggest
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import EMPTY
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.shape import Fields, Row, RowError, Shape, as_text, is_blank, lowered


class TextShape(Shape):
    def __init__(self, fields: Fields) -> None:
        self._text, self.document = fields.require("text"), fields.find("document")
        self._others = [key for key in fields.keys if key not in (self._text, self.document)]

    def __str__(self) -> str:
        return f"plain text in `{self._text}`" + (f" (not read: {', '.join(self._others)})" if self._others else "")

    def reason_to_pass(self, row: Row) -> str | None:
        return EMPTY if isinstance(text := lowered(row).get(self._text), str) and not text.strip() else None

    def read(self, row: Row, place: str, findings: Findings) -> PlainText:
        return PlainText(as_text(lowered(row).get(self._text), self._text))


class LabelShape(Shape):
    def __init__(self, fields: Fields, settings: RowSettings, class_labels: dict[str, list[str]]) -> None:
        self._text, self._label = fields.require("text"), fields.require("label")
        self._pair, self.document = fields.find("text_pair"), fields.find("document")
        if not self._pair and fields.find("prompt"):  # as in QNLI: a question, and a sentence that may answer it
            self._text, self._pair = fields.require("prompt"), self._text
        self._names = settings.tag_names or lowered(class_labels).get(self._label)
        self._allowed = settings.labels

    def __str__(self) -> str:
        return f"labels in `{self._label}`, text in `{self._text}`" + (f" and `{self._pair}`" if self._pair else "")

    def read(self, row: Row, place: str, findings: Findings) -> LabelledText:
        row = lowered(row)
        label, pair = as_text(row.get(self._label), self._label).strip(), row.get(self._pair or "")
        if self._names and label not in self._names:
            if not label.isdecimal() or int(label) >= len(self._names):
                raise RowError(f"has the label {label}, but the names go from 0 to {len(self._names) - 1}.")
            label = self._names[int(label)]
        if self._allowed is not None and label not in self._allowed:
            raise RowError(f"has the label '{label}', which is not among `labels`. {suggest(label, self._allowed)}")
        second = None if is_blank(pair) else as_text(pair, str(self._pair))
        return LabelledText(as_text(row.get(self._text), self._text), second, label)


class ExampleShape(Shape):
    def __init__(self, fields: Fields) -> None:
        self._target = fields.find("target") or fields.find("response") or fields.require("target")
        self.document = fields.find("document")
        self._inputs = [key for key in fields.keys if key not in (self._target, self.document)]

    def __str__(self) -> str:
        return f"targets in `{self._target}`, inputs in {', '.join(f'`{name}`' for name in self._inputs)}"

    def read(self, row: Row, place: str, findings: Findings) -> Example:
        row = lowered(row)
        given = row.get(self._target)
        given = given.get("text") if isinstance(given, dict) else given  # SQuAD's answers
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


def _is_textual(value: Any) -> bool:
    return all(isinstance(item, str | int | float | None) for item in (value if isinstance(value, list) else [value]))


def _as_input(value: Any, name: str) -> str | list[str]:
    if isinstance(value, list):
        return [as_text(item, name) for item in value if not is_blank(item)]
    return "" if is_blank(value) else as_text(value, name)
