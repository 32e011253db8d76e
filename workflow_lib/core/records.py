"""Defines the record: one entry of a raw file, with its origin, in a form that depends on no model.

Records are stored in shards, which are WebDataset tar files. A split's manifest lists its shards and its raw files.
"""

from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from workflow_lib.core import conversation, media, tagged_text  # noqa: F401 - importing them registers their types
from workflow_lib.core.content import CONTENT_TYPES, RecordContent

ContentT = TypeVar("ContentT", bound=RecordContent, default=Any, covariant=True)
KEY_DIGITS = 9
_OPTIONAL_ID_FIELDS = ("document", "group", "item")


@dataclass(frozen=True, slots=True)
class Record(Generic[ContentT]):
    """Holds the content of one entry of a split, and the file and line that it came from."""

    index: int
    """The record's position in its split, from 0."""
    file_index: int
    """The position of its raw file among the split's. File names stay in the manifest, so shards hold no path."""
    line: int
    """The line of the raw file at which the record starts, from 1. In a file without lines, a running number."""
    content: ContentT
    document: str | None = None
    """The id of the document that the record is part of, if the format has documents."""
    group: str | None = None
    """The record's value for the dataset's `group_by` setting, such as a patient's id, or None without one."""
    item: str | None = None
    """The record's name inside a raw folder or tar, where `line` is only a running number."""

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON that a shard stores. The index is left out, since it is the sample's key in the tar."""
        ids = {name: value for name in _OPTIONAL_ID_FIELDS if (value := getattr(self, name)) is not None}
        source = {"file": self.file_index, "line": self.line}
        return {"kind": self.content.kind, **self.content.to_json(), **ids, "source": source}

    @staticmethod
    def from_json(key: str, fields: dict[str, Any]) -> "Record":
        """Rebuilds a record from its stored JSON and its key, which is its number after any prefix."""
        source, content = fields["source"], CONTENT_TYPES[fields["kind"]].from_json(fields)
        number = int(key.rpartition("-")[2])
        return Record(number, source["file"], source["line"], content, *map(fields.get, _OPTIONAL_ID_FIELDS))


def format_location(file: str, line: int, item: str | None = None) -> str:
    """Formats a place in a raw file as `file:line`, or as `file:line (item)`."""
    return f"{file}:{line} ({item})" if item else f"{file}:{line}"


def format_record_key(index: int) -> str:
    """Returns a record's WebDataset key: its index, padded to nine digits."""
    return str(index).zfill(KEY_DIGITS)
