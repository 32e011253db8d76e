"""Defines the manifest, which says what a folder of shards holds and which raw files it was made from.

A part is the share of a split's shards that one of several parallel jobs writes.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self, TypeVar

from workflow_lib.core.files import list_dir
from workflow_lib.core.findings import Findings
from workflow_lib.core.settings import FrozenModel, VersionedModel

MANIFEST_FILE = "manifest.json"
REJECTS_FILE = "rejects.jsonl"
"""The file that lists the bad records which `on_error: skip` left out."""

Item = TypeVar("Item")


class RawFile(FrozenModel):
    """Identifies a file that a dataset was read from."""

    name: str
    """The file's path, or its URL without secrets."""
    sha256: str
    """The digest of the file, and of any files that are read along with it, such as the images that a table names."""
    commit: str | None = None
    """The commit that was fetched, for a dataset from the Hugging Face hub, and else None."""
    archive: "RawFile | None" = None
    """The zip or tar that the file is a member of, or None. `name` then starts with the archive's name."""

    @property
    def is_url(self) -> bool:
        """Whether the file was downloaded from an HTTP or HTTPS address."""
        return self.name.startswith(("http://", "https://"))


class ShardInfo(FrozenModel):
    """Holds one tar's file name, number of samples, size and digest."""

    name: str
    samples: int
    bytes: int
    sha256: str


class Manifest(VersionedModel):
    """Describes the shards of one split, or of one part of a split."""

    samples: int
    """The number of records in all the shards."""
    shards: list[ShardInfo]
    sources: list[RawFile]
    """The split's raw files, in the order that a record's `file_index` counts them."""
    labels: dict[str, int]
    """How often each label occurs, in sorted order."""
    notes: list[str]
    """Lines for the user on what the reader detected, such as columns and tag scheme."""
    findings: Findings
    """The problems found in the raw files. A record with an error is in no shard, and makes validation fail."""

    @classmethod
    def merge(cls, parts: Sequence["Manifest"]) -> Self:
        """Combines the manifests of a split's parts into the manifest of the whole split."""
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
    """Returns the items that one of `num_parts` parallel jobs handles: every `num_parts`-th, starting at `part`."""
    return items[part::num_parts]


def remove_extra_parts(folder: Path, num_parts: int) -> None:
    """Deletes the files in `folder` that are named for a part number of `num_parts` or more.

    They are left from a higher `parts` setting, and list files that the remaining parts are about to rewrite.
    """
    for path in list_dir(folder):
        if (number := path.name.lstrip(".").partition(".")[0]).isdigit() and int(number) >= num_parts:
            path.unlink(missing_ok=True)
