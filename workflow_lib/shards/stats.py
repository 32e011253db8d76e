"""Counts records, and remembers enough of each for the checks of whole splits."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from workflow_lib.core.content import CONTENT_TYPES
from workflow_lib.core.digests import hash_text
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record, format_location
from workflow_lib.core.settings import VersionedModel

Fingerprints = NDArray[np.int64]
"""A row per record: hashes of its input, of all of it and of its group (or 0), and its number, file and line."""
INPUT_HASH_COL, RECORD_HASH_COL, GROUP_HASH_COL, RECORD_NUMBER_COL, FILE_COL, LINE_COL = range(6)


class DatasetStats(VersionedModel):
    counts: Counter[str]
    labels: Counter[str]
    first_use: dict[str, tuple[int, int]]
    """The file and line where each label is first seen."""
    kinds: dict[str, tuple[int, int]]
    """The same for each kind of content."""
    forms: dict[str, tuple[int, int]] = Field(default_factory=dict)
    findings: Findings

    @classmethod
    def compute(cls, records: Iterable[Record], findings: Findings) -> tuple[Self, Fingerprints]:
        counts, labels, first_use, rows = Counter(samples=0), Counter[str](), {}, array("q")
        kinds, forms = dict[str, tuple[int, int]](), dict[str, tuple[int, int]]()
        for record in records:
            kinds.setdefault(record.content.kind, (record.file_index, record.line))
            if form := record.content.shape_description:
                forms.setdefault(form, (record.file_index, record.line))
            counts["samples"] += 1
            for what, count in record.content.count_items().items():
                counts[what] += count
            for label in record.content.labels:
                labels[label] += 1
                if label not in first_use:
                    first_use[label] = (record.file_index, record.line)
            group = hash_text(record.group) if record.group else 0
            rows.extend(
                (*map(hash_text, record.content.dedup_keys), group, record.index, record.file_index, record.line)
            )
        census = cls(counts=counts, labels=labels, first_use=first_use, kinds=kinds, forms=forms, findings=findings)
        return census, np.array(rows, dtype=np.int64).reshape(-1, LINE_COL + 1)

    @classmethod
    def merge(cls, parts: Sequence["DatasetStats"]) -> Self:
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


@dataclass(frozen=True)
class SplitStats:
    stats: DatasetStats
    fingerprints: Fingerprints
    files: Sequence[str]
    get_item_name: Callable[[tuple[int, int]], str | None] = lambda place: None

    def location(self, file: int, line: int) -> str:
        return format_location(self.files[file], line, self.get_item_name((file, line)))

    @property
    def modality(self) -> str:
        """What two records with the same fingerprint share."""
        return next((getattr(CONTENT_TYPES[kind], "modality", "text") for kind in self.stats.kinds), "text")

    def row_location(self, row: int) -> str:
        return self.location(*self.fingerprints[row, FILE_COL:])


def _merge_first_uses(parts: Iterable[Mapping[str, tuple[int, int]]]) -> dict[str, tuple[int, int]]:
    first: dict[str, tuple[int, int]] = {}
    for name, place in sorted((use for part in parts for use in part.items()), key=lambda use: use[1]):
        first.setdefault(name, place)
    return first
