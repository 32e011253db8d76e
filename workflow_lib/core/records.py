"""What a raw file becomes: records that know their origin and no model."""

from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from workflow_lib.core import conversation, media, tagged  # noqa: F401 - importing them registers their contents
from workflow_lib.core.content import CONTENTS, Content

Held = TypeVar("Held", bound=Content, default=Any, covariant=True)
_IDS = ("document", "group", "item")


@dataclass(frozen=True, slots=True)
class Record(Generic[Held]):
    number: int
    """Its position in the split."""
    file: int
    """Which of the split's raw files it is from. Names stay in the manifest, so shards hold no path."""
    line: int
    content: Held
    document: str | None = None
    group: str | None = None
    """Its value of the dataset's `group_by`."""
    item: str | None = None
    """Its name within the raw file, where that is a folder or a tar and `line` only counts."""

    def to_json(self) -> dict[str, Any]:
        ids = {name: value for name in _IDS if (value := getattr(self, name)) is not None}
        source = {"file": self.file, "line": self.line}
        return {"kind": self.content.kind, **self.content.to_json(), **ids, "source": source}

    @staticmethod
    def from_json(key: str, fields: dict[str, Any]) -> "Record":
        source, content = fields["source"], CONTENTS[fields["kind"]].from_json(fields)
        return Record(int(key), source["file"], source["line"], content, *map(fields.get, _IDS))


def source_place(file: str, line: int, item: str | None = None) -> str:
    return f"{file}:{line} ({item})" if item else f"{file}:{line}"


def record_key(number: int) -> str:
    return str(number).zfill(9)
