"""The `RowSchema` interface, which turns rows into records, and helpers that find and convert a row's fields."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from workflow_lib.core.content import RecordContent
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import TextFields
from workflow_lib.formats.rows import FieldNames
from workflow_lib.tagging.schemes import TagScheme

Row = Mapping[str, Any]
"""One decoded row of a file, such as a JSON object or a line of CSV, as its values by field name."""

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
    "sentence": ("sentence_id",),
}
"""The usual field names for each role, in order of precedence. A role is a key of the `fields` setting."""
WARNING_KEY = "\0warning"
"""The key under which a row may carry the kind and the message of a warning on how it was made."""


class RowError(Exception):
    """A row is invalid. The message is shown after the row's location, as in "has no text"."""


class BadRow(NamedTuple):
    """Stands in for a row that could not be decoded, with the error message and the raw text."""

    message: str
    raw: str
    """What `rejects.jsonl` stores: the row's text, or else the path or tar key of what could not be read."""


class RowSchema(ABC):
    """Turns the rows of one file into one kind of record. Its `str()` says which fields it reads."""

    scheme: TagScheme | None = None
    """The tag scheme, for rows of tagged words."""
    document_field: str | None = None
    """The field that holds the id of a row's document, or None if the rows have none."""
    text_fields: TextFields | None = None
    """The fields from which many rows can be read at once, for rows of plain text."""

    @abstractmethod
    def parse_row(self, row: Row, place: str, findings: Findings) -> RecordContent | None:
        """Returns a row's content. For a bad row, raises `RowError`, or adds an error at `place` and returns None."""

    def estimate_media_bytes(self, row: Row) -> int:
        """Estimates the bytes of media that the row adds to a shard, without decoding them."""
        return 0

    def get_skip_reason(self, row: Row) -> str | None:
        """Returns a noun such as "empty record" if the row is to be counted and skipped, or else None."""
        return None


class FieldFinder:
    """Finds which field of a file's first rows plays a role such as "text" or "label", ignoring letter case.

    `configured` is the dataset's `fields` setting. All field names are returned in lower case.
    """

    def __init__(self, rows: Sequence[Row], configured: FieldNames) -> None:
        self.rows, self.configured = rows, configured
        self.keys = list(dict.fromkeys(key for row in rows for key in lowercase_keys(row) if key != WARNING_KEY))
        """Every field name in the rows, in lower case. `rows` keeps the names as the file has them."""

    def find(self, role: str) -> str | None:
        """Returns the role's field, or None. Raises `RowError` if the config names a field that no row has."""
        field = next((name for name in self.candidate_names(role) if name in self.keys), None)
        if not field and (name := getattr(self.configured, role)):
            raise RowError(f"has no field `{name}`, which `fields.{role}` names. {did_you_mean(name, self.keys)}")
        return field

    def require(self, role: str) -> str:
        """Returns the role's field. Raises `RowError` if there is none."""
        if field := self.find(role):
            return field
        message = f"has the fields {', '.join(self.keys) or '(none)'}, and none of them is known to hold the {role}."
        raise RowError(f"{message} Name the field with `fields: {{{role}: ...}}`.")

    def candidate_names(self, role: str) -> list[str]:
        """Returns the role's configured name, or else its aliases that the config gives to no other role."""
        if name := getattr(self.configured, role):
            return [name.strip().lower()]
        taken = {str(name).strip().lower() for _, name in self.configured if name}
        return [name for name in FIELD_ALIASES[role] if name not in taken]

    def describe_unused(self, *used: str | None) -> str:
        """Returns a suffix such as " (not read: id, url)" that lists the fields not in `used`, or ""."""
        unused = [key for key in self.keys if key not in used]
        return f" (not read: {', '.join(unused)})" if unused else ""

    def list_spellings(self, field: str) -> list[str]:
        """Returns the ways in which the rows write a field's name, such as `text` and `Text`."""
        keys = dict.fromkeys(key for row in self.rows for key in row)
        return [key for key in keys if str(key).strip().lower() == field]

    def values(self, role: str) -> list[Any]:
        """Returns the value of the role's field in each row that has one."""
        field = self.find(role) or ""
        return [value for row in self.rows if (value := lowercase_keys(row).get(field)) is not None]


def lowercase_keys(row: Row) -> dict[str, Any]:
    """Returns the row with its keys stripped and in lower case."""
    return {str(key).strip().lower(): value for key, value in row.items()}


def get_first(fields: Row, *names: str) -> Any:
    """Returns the value of the first of `names` whose value is not None, or None."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def is_blank(value: Any) -> bool:
    """Returns whether a value is None, an empty list, white space, or the NaN that pandas writes for no value."""
    if isinstance(value, float):
        return math.isnan(value)
    return not value.strip() if isinstance(value, str) else value in (None, [])


def as_list(value: Any) -> list[Any]:
    """Returns a list unchanged, and wraps any other value in one."""
    return value if isinstance(value, list) else [value]


def as_text(value: Any, name: str) -> str:
    """Returns the value of the field `name` as text. Raises `RowError` if it is blank or is not a scalar.

    Numbers and booleans are converted, since a spreadsheet turns an answer such as 42 into a number.
    """
    if is_blank(value):
        raise RowError(f"has nothing in `{name}`. Fill it, or delete the record.")
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise RowError(f"has {str(value)[:60]} in `{name}`, where text belongs.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def resolve_label_name(label: str, names: Sequence[str] | None) -> str:
    """Returns the name of a label that is one of `names` or an index into them. Without names, any label is kept."""
    if not names or label in names:
        return label
    if not label.isdecimal() or len(label) > 100 or int(label) >= len(names):  # int() refuses thousands of digits
        raise RowError(f"has the label {label[:100]}, but the names go from 0 to {len(names) - 1}.")
    if not names[int(label)]:
        raise RowError(f"has the label {label}, to which `tag_names` gives no name.")
    return str(names[int(label)])
