"""Counts records and labels, and keeps a fingerprint of each record for the checks of whole splits."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from workflow_lib.core.arrays import iter_slices
from workflow_lib.core.content import CONTENT_TYPES, PlainText
from workflow_lib.core.digests import hash_text
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import format_location
from workflow_lib.core.settings import VersionedModel
from workflow_lib.core.text_batch import RecordStream, TextBatch, list_input_keys
from workflow_lib.shards.manifest import Offsets
from workflow_lib.shards.sketches import SketchFiles

Fingerprints = NDArray[np.int64]
"""A row for each record: hashes of its input, whole content and group (or 0), then its number, file index and line."""
INPUT_HASH_COL, RECORD_HASH_COL, GROUP_HASH_COL, RECORD_NUMBER_COL, FILE_COL, LINE_COL = range(6)
"""The columns of `Fingerprints`. Equal inputs or groups in two splits are a leak; equal records are duplicates."""
FINGERPRINT_COLUMNS = ("input_hash", "content_hash", "group_hash", "number", "file", "line")
"""The names of those columns in SQL."""


class DatasetStats(VersionedModel):
    """Holds the counts over some records, and the problems found while reading them."""

    counts: Counter[str]
    """The numbers of samples, and of whatever their content counts, such as tokens and entities."""
    labels: Counter[str]
    """How often each class or entity label occurs."""
    first_use: dict[str, tuple[int, int]]
    """The file index and line at which each label is first seen."""
    kinds: dict[str, tuple[int, int]]
    """The file index and line at which each kind of content, such as "text" or "robot_step", is first seen."""
    forms: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The file index and line at which each form is first seen. Validation refuses a dataset with more than one.

    A form describes in words the sizes that all records must share, such as "nodes of 4 features" or a robot's cameras
    and vector lengths. Only graphs and robot steps have one.
    """
    findings: Findings

    @classmethod
    def compute(cls, records: RecordStream, findings: Findings) -> tuple[Self, Fingerprints]:
        """Returns the records' statistics and their fingerprints. Reading `records` may add to `findings`."""
        counts, labels, first_use, rows = Counter(samples=0), Counter[str](), dict[str, tuple[int, int]](), array("q")
        kinds, forms = dict[str, tuple[int, int]](), dict[str, tuple[int, int]]()
        for record in records:
            if isinstance(record, TextBatch):
                kinds.setdefault(PlainText.kind, tuple(record.origins[0, 1:].tolist()))
                counts["samples"] += len(record)
                hashes = np.fromiter(map(hash_text, list_input_keys(record)), np.int64, len(record))
                rows.frombytes(np.column_stack([hashes, hashes, np.zeros_like(hashes), record.origins]).tobytes())
                continue
            content, location = record.content, (record.file_index, record.line)
            kinds.setdefault(content.kind, location)
            if shape := content.shape_description:
                forms.setdefault(shape, location)
            counts["samples"] += 1
            for name, count in content.count_items().items():
                counts[name] += count
            for label in content.labels:
                labels[label] += 1
                first_use.setdefault(label, location)
            group = hash_text(record.group) if record.group else 0
            input_key, content_key = content.dedup_keys
            input_hash = hash_text(input_key)
            content_hash = input_hash if content_key is input_key else hash_text(content_key)
            rows.extend((input_hash, content_hash, group, record.index, *location))
        stats = cls(counts=counts, labels=labels, first_use=first_use, kinds=kinds, forms=forms, findings=findings)
        return stats, np.array(rows, dtype=np.int64).reshape(-1, LINE_COL + 1)

    def shift_files(self, offset: int) -> Self:
        """Returns the statistics with `offset` added to each file index."""
        uses = {field: getattr(self, field).items() for field in ("first_use", "kinds", "forms")}
        shifted = {field: {name: (file + offset, line) for name, (file, line) in uses[field]} for field in uses}
        return self.model_copy(update=shifted)

    @classmethod
    def merge(cls, parts: Sequence["DatasetStats"]) -> Self:
        """Combines the statistics of several sets of records."""
        counts = Counter[str]()
        for part in parts:
            counts.update(part.counts)
        return cls(
            counts=counts,
            labels=sum((part.labels for part in parts), Counter[str]()),
            first_use=_merge_first_uses(part.first_use for part in parts),
            kinds=_merge_first_uses(part.kinds for part in parts),
            forms=_merge_first_uses(part.forms for part in parts),
            findings=Findings.merge(part.findings for part in parts),
        )


class RecordHashes(NamedTuple):
    """Holds the fingerprints and sketches of some of a split's records, and the offsets for the numbers in them."""

    fingerprints: Fingerprints | Path
    """A table, or its `.npy` file."""
    sketches: SketchFiles | None = None
    """The files from which near copies are found, if the dataset sets `similarity`."""
    offsets: Offsets = Offsets()

    def iter_fingerprints(self) -> Iterator[Fingerprints]:
        """Yields the fingerprints with their numbers in the whole split, a slice at a time."""

        def open_table() -> Fingerprints:  # anew for each slice, so that its pages are freed
            return np.load(table, mmap_mode="r") if isinstance(table := self.fingerprints, Path) else table

        shift = np.zeros(len(FINGERPRINT_COLUMNS), dtype=np.int64)
        shift[[RECORD_NUMBER_COL, FILE_COL]] = self.offsets
        return (open_table()[span] + shift for span in iter_slices(len(open_table())))


@dataclass(frozen=True)
class SplitStats:
    """Holds a whole split's statistics and fingerprints, and the names of its raw files."""

    stats: DatasetStats
    hashes: Sequence[RecordHashes]
    """The hashes of all the records, in any order. No two records have the same number."""
    files: Sequence[str]
    get_item_name: Callable[[tuple[int, int]], str | None] = lambda location: None
    """Returns the name within its raw file of the record at a (file index, line), if the record has one."""

    @property
    def num_records(self) -> int:
        """The number of valid records."""
        return self.stats.counts["samples"]

    def location(self, file: int, line: int) -> str:
        """Formats a record's location for a message. `file` is an index into `files`."""
        return format_location(self.files[file], line, self.get_item_name((file, line)))

    @property
    def modality(self) -> str:
        """The records' modality: "image" (robot steps too), "series" or "graph", and "text" if they have no media.

        Messages about duplicates and leaks use it, as in "same image as ...".
        """
        return next((getattr(CONTENT_TYPES[kind], "modality", "text") for kind in self.stats.kinds), "text")


def _merge_first_uses(parts: Iterable[Mapping[str, tuple[int, int]]]) -> dict[str, tuple[int, int]]:
    first: dict[str, tuple[int, int]] = {}
    for name, location in sorted((use for part in parts for use in part.items()), key=lambda use: use[1]):
        first.setdefault(name, location)
    return first
