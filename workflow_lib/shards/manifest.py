"""Defines the manifest, which says what a folder of shards holds and which raw files it was made from."""

from dataclasses import replace
from typing import NamedTuple

from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record
from workflow_lib.core.settings import FrozenModel, VersionedModel

MANIFEST_FILE = "manifest.json"
PIECES_FOLDER = ".pieces"
"""The folder beside a split's tars, or token files, that holds the pieces' own files, to which those are links."""
REJECTS_FILE = "rejects.jsonl"
"""The file that lists the bad records which `on_error: skip` left out."""


class RawFile(FrozenModel):
    """Identifies a file that a dataset was read from."""

    name: str
    """The file's path, or its URL without secrets."""
    sha256: str
    """The digest of the file, and of any files that are read along with it, such as the images that a table names."""
    commit: str | None = None
    """The commit that was fetched of a hub dataset, or the version of an object in cloud storage, and else None."""
    archive: "RawFile | None" = None
    """The zip or tar that the file is a member of, or None. `name` then starts with the archive's name."""

    @property
    def is_url(self) -> bool:
        """Whether the file was downloaded from an HTTP or HTTPS address."""
        return self.name.startswith(("http://", "https://"))


class Offsets(NamedTuple):
    """Holds what to add to the numbers that a piece of a split stores, to get those in the whole split.

    A piece is a file, a run of a file's lines, or several small files. It counts from its own first file on.
    """

    record: int = 0
    """What to add to the number in a record's key."""
    file: int = 0
    """What to add to a record's `source.file`."""

    def apply(self, record: Record) -> Record:
        """Returns the record with its numbers in the whole split."""
        if not any(self):
            return record
        return replace(record, index=record.index + self.record, file_index=record.file_index + self.file)


class ShardInfo(FrozenModel):
    """Holds one tar's file name, number of samples, size and digest."""

    name: str
    samples: int
    bytes: int
    sha256: str
    offsets: Offsets = Offsets()


class Manifest(VersionedModel):
    """Describes the shards of one split."""

    format_version: int = 2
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
