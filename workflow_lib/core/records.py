"""What a raw file becomes: records that know their origin and no model."""

from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from workflow_lib.core import conversation, media, tagged_text  # noqa: F401 - importing them registers their types
from workflow_lib.core.content import CONTENT_TYPES, RecordContent

ContentT = TypeVar("ContentT", bound=RecordContent, default=Any, covariant=True)
_OPTIONAL_ID_FIELDS = ("document", "group", "item")


@dataclass(frozen=True, slots=True)
class Record(Generic[ContentT]):
    index: int
    """Its position in the split."""
    file_index: int
    """Which of the split's raw files it is from. Names stay in the manifest, so shards hold no path."""
    line: int
    content: ContentT
    document: str | None = None
    group: str | None = None
    """Its value of the dataset's `group_by`."""
    item: str | None = None
    """Its name within the raw file, where that is a folder or a tar and `line` only counts."""

    def to_json(self) -> dict[str, Any]:
        ids = {name: value for name in _OPTIONAL_ID_FIELDS if (value := getattr(self, name)) is not None}
        source = {"file": self.file_index, "line": self.line}
        return {"kind": self.content.kind, **self.content.to_json(), **ids, "source": source}

    @staticmethod
    def from_json(key: str, fields: dict[str, Any]) -> "Record":
        source, content = fields["source"], CONTENT_TYPES[fields["kind"]].from_json(fields)
        return Record(int(key), source["file"], source["line"], content, *map(fields.get, _OPTIONAL_ID_FIELDS))


def format_location(file: str, line: int, item: str | None = None) -> str:
    return f"{file}:{line} ({item})" if item else f"{file}:{line}"


def format_record_key(index: int) -> str:
    return str(index).zfill(9)
