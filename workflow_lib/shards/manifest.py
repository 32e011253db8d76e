"""What a folder of shards holds, and what it was made from."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self, TypeVar

from workflow_lib.core.files import list_dir
from workflow_lib.core.findings import Findings
from workflow_lib.core.settings import FrozenModel, VersionedModel

MANIFEST_FILE = "manifest.json"
REJECTS_FILE = "rejects.jsonl"

Item = TypeVar("Item")


class RawFile(FrozenModel):
    name: str
    """The path or URL, as the config gives it."""
    sha256: str
    commit: str | None = None
    """Of a dataset from the hub."""

    @property
    def is_url(self) -> bool:
        return self.name.startswith(("http://", "https://"))


class ShardInfo(FrozenModel):
    name: str
    samples: int
    bytes: int
    sha256: str


class Manifest(VersionedModel):
    samples: int
    shards: list[ShardInfo]
    sources: list[RawFile]
    labels: dict[str, int]
    """How often each label occurs, in sorted order."""
    notes: list[str]
    """What the reader detected, such as columns and tag scheme."""
    findings: Findings
    """From reading the raw files. A record with an error is in no shard, and validation fails."""

    @classmethod
    def merge(cls, parts: Sequence["Manifest"]) -> Self:
        labels = sum((Counter(part.labels) for part in parts), Counter[str]())
        return cls(
            samples=sum(part.samples for part in parts),
            shards=sorted((shard for part in parts for shard in part.shards), key=lambda shard: shard.name),
            sources=parts[0].sources,
            labels=dict(sorted(labels.items())),
            notes=parts[0].notes,
            findings=Findings.merge(part.findings for part in parts),
        )


def select_part(items: Sequence[Item], part: int, num_parts: int) -> Sequence[Item]:
    return items[part::num_parts]


def remove_extra_parts(folder: Path, num_parts: int) -> None:
    """Deletes the records of parts that a higher `parts` setting left: the others are about to rewrite their files."""
    for path in list_dir(folder):
        if (number := path.name.lstrip(".").partition(".")[0]).isdigit() and int(number) >= num_parts:
            path.unlink(missing_ok=True)
