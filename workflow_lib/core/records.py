"""What a raw file becomes: records that know their origin and no model."""

from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from workflow_lib.core import conversation, tagged  # noqa: F401 - importing them registers their contents
from workflow_lib.core.content import CONTENTS, Content

Held = TypeVar("Held", bound=Content, default=Any, covariant=True)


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

    def to_json(self) -> dict[str, Any]:
        ids = {name: value for name, value in (("document", self.document), ("group", self.group)) if value is not None}
        source = {"file": self.file, "line": self.line}
        return {"kind": self.content.kind, **self.content.to_json(), **ids, "source": source}

    @staticmethod
    def from_json(key: str, fields: dict[str, Any]) -> "Record":
        source, content = fields["source"], CONTENTS[fields["kind"]].from_json(fields)
        return Record(int(key), source["file"], source["line"], content, fields.get("document"), fields.get("group"))


def record_key(number: int) -> str:
    return f"{number:09d}"
