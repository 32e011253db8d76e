"""What a file's rows hold, and which of their fields hold it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from workflow_lib.core.content import RecordContent
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.formats.rows import FieldNames
from workflow_lib.tagging.schemes import TagScheme

Row = Mapping[str, Any]

FIELD_ALIASES = {
    "text": ("text", "sentence", "content", "sentence1", "premise", "texta", "text_a", "text1", "question1", "review"),
    "text_pair": ("text_pair", "sentence2", "hypothesis", "textb", "text_b", "text2", "question2"),
    "label": ("label", "class", "labels", "gold_label", "sentiment"),
    "target": ("target", "summary", "answer", "answers", "highlights"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "prompt", "question", "query"),
    "input": ("input", "context"),
    "history": ("history",),
    "response": ("output", "response", "completion"),
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "non_preferred_output"),
    "tools": ("tools", "functions"),
    "caption": ("caption", "captions", "description"),
    "image": ("image", "images", "file_name", "filename", "image_path", "img"),
    "series": ("timeseries", "series", "ts", "time_series"),
    "smiles": ("smiles", "canonical_smiles"),
    "nodes": ("nodes", "node_feat", "node_features"),
    "edges": ("edges", "edge_index"),
    "document": ("document_id", "doc_id", "docid", "id"),
}


class RowError(Exception):
    """The message goes after the row's place."""


class BadRow(NamedTuple):
    """In place of a row that could not be decoded."""

    message: str
    raw: str


class RowSchema(ABC):
    scheme: TagScheme | None = None
    document_field: str | None = None
    """The field with the document's id."""

    @abstractmethod
    def parse_row(self, row: Row, place: str, findings: Findings) -> RecordContent | None:
        """Raises `RowError`, or gives None after adding an error to `findings`."""

    def estimate_media_bytes(self, row: Row) -> int:
        """About the bytes of media that the row adds to a shard."""
        return 0

    def get_skip_reason(self, row: Row) -> str | None:
        """A noun for a row that is no record, and is only counted."""
        return None


@dataclass(frozen=True)
class FieldFinder:
    """Finds a role's field among those of the first rows, in any letter case."""

    rows: Sequence[Row]
    configured: FieldNames

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in lowercase_keys(row)))

    def find(self, role: str) -> str | None:
        found = next((name for name in self.candidate_names(role) if name in self.keys), None)
        if not found and (name := getattr(self.configured, role)):
            raise RowError(f"has no field `{name}`, which `fields.{role}` names. {did_you_mean(name, self.keys)}")
        return found

    def candidate_names(self, role: str) -> list[str]:
        """Those that a role's field may have."""
        if name := getattr(self.configured, role):
            return [name.strip().lower()]
        taken = {str(name).strip().lower() for _, name in self.configured if name}
        return [name for name in FIELD_ALIASES[role] if name not in taken]

    def describe_unused(self, *used: str | None) -> str:
        others = [key for key in self.keys if key not in used]
        return f" (not read: {', '.join(others)})" if others else ""

    def require(self, role: str) -> str:
        if not (name := self.find(role)):
            raise RowError(
                f"has the fields {', '.join(self.keys) or '(none)'}, and none of them is known to hold the {role}. "
                f"Name it with `fields: {{{role}: ...}}`."
            )
        return name

    def values(self, role: str) -> list[Any]:
        name = self.find(role)
        return [value for row in self.rows if (value := lowercase_keys(row).get(name or "")) is not None]


def lowercase_keys(row: Row) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items()}


def is_blank(value: Any) -> bool:
    """pandas writes NaN for nothing."""
    return not value.strip() if isinstance(value, str) else value in (None, []) or _is_nan(value)


def as_text(value: Any, name: str) -> str:
    """Numbers too, since a spreadsheet makes one of an answer such as 42."""
    if is_blank(value):
        raise RowError(f"has nothing in `{name}`. Fill it, or delete the record.")
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float):
        raise RowError(f"has {str(value)[:60]} in `{name}`, where text belongs.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def resolve_label_name(label: str, names: Sequence[str] | None) -> str:
    """Where there are names, a label is one of them or its number."""
    if not names or label in names:
        return label
    if not label.isdecimal() or int(label) >= len(names):
        raise RowError(f"has the label {label}, but the names go from 0 to {len(names) - 1}.")
    return str(names[int(label)])


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
