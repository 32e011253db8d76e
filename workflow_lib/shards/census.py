"""Counts records and remembers enough of each to find duplicates, leaks and stray labels."""

import difflib
import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.errors import suggest
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record
from workflow_lib.core.settings import Stored
from workflow_lib.core.units import plural

Fingerprints = NDArray[np.int64]
"""A row per record: a hash of its text, a hash of its group or else 0, its file and its line."""
TEXT, GROUP = 0, 1


class Census(Stored):
    counts: Counter[str]
    labels: Counter[str]
    first_use: dict[str, tuple[int, int]]
    """The file and line where each label is first seen."""
    findings: Findings

    @classmethod
    def take(cls, records: Iterable[Record], findings: Findings) -> tuple[Self, Fingerprints]:
        counts, labels, first_use, rows = Counter(samples=0), Counter[str](), {}, array("q")
        for record in records:
            counts.update(record.content.counts(), samples=1)
            for label in record.content.labels:
                labels[label] += 1
                if label not in first_use:
                    first_use[label] = (record.file, record.line)
            group = _hash(record.group) if record.group else 0
            rows.extend((_hash("".join(record.content.words)), group, record.file, record.line))
        census = cls(counts=counts, labels=labels, first_use=first_use, findings=findings)
        return census, np.array(rows, dtype=np.int64).reshape(-1, 4)

    @classmethod
    def merge(cls, parts: Sequence["Census"]) -> Self:
        counts = Counter[str]()
        for part in parts:
            counts.update(part.counts)
        uses = sorted((use for part in parts for use in part.first_use.items()), reverse=True)
        return cls(
            counts=counts,
            labels=sum((part.labels for part in parts), Counter[str]()),
            first_use=dict(uses),
            findings=Findings.merge(part.findings for part in parts),
        )


@dataclass(frozen=True)
class SplitCensus:
    census: Census
    fingerprints: Fingerprints
    files: Sequence[str]

    def place(self, file: int, line: int) -> str:
        return f"{self.files[file]}:{line}"

    def place_of_row(self, row: int) -> str:
        return self.place(*self.fingerprints[row, 2:])


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def find_duplicates(split: SplitCensus, findings: Findings) -> None:
    _, first, group = np.unique(split.fingerprints[:, TEXT], return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[group] != np.arange(len(group)))
    if len(repeats):
        original = split.place_of_row(first[group[repeats[0]]])
        message = f"same text as {original} ({plural(len(repeats), 'such repeat')} in this split)"
        findings.warn("duplicate", split.place_of_row(repeats[0]), message)


def find_leaks(splits: Mapping[str, SplitCensus], findings: Findings) -> None:
    train_first = sorted(splits, key=lambda name: name != "train")
    for (earlier, later), (column, what) in product(combinations(train_first, 2), [(TEXT, "text"), (GROUP, "group")]):
        known, hashes = splits[earlier].fingerprints[:, column], splits[later].fingerprints[:, column]
        leaked = np.flatnonzero(np.isin(hashes, known) & (hashes != 0))
        if len(leaked):
            twin = splits[earlier].place_of_row(int(np.argmax(known == hashes[leaked[0]])))
            message = f"same {what} as {twin} ({len(leaked):,} of {len(hashes):,} in {later} also in {earlier})"
            findings.warn("leak", splits[later].place_of_row(leaked[0]), message)


def find_lone_group(split: SplitCensus, findings: Findings) -> None:
    groups = split.fingerprints[:, GROUP]
    if len(groups) > 1 and groups[0] and (groups == groups[0]).all():
        message = f"all {len(groups):,} records from here on are one group, so their F1 gets no interval"
        findings.warn("one group", split.place_of_row(0), f"{message}. Check the document markers, or `group_by`.")


def find_lookalike_labels(split: SplitCensus, findings: Findings) -> None:
    """A label that is far rarer than one spelled nearly the same is likely a typing error."""
    labels = split.census.labels
    for label, count in labels.items():
        common = {other.lower(): other for other in labels if labels[other] >= 10 * count}
        for nearest in difflib.get_close_matches(label.lower(), common, n=1, cutoff=0.8):
            message = f"this sample has the rare label '{label}'. Did you mean '{common[nearest]}'?"
            findings.warn("rare label", split.place(*split.census.first_use[label]), message)


def find_untrained_labels(splits: Mapping[str, SplitCensus], findings: Findings) -> None:
    trained = splits["train"].census.labels
    for split in splits.values():
        for label, use in split.census.first_use.items():
            if label not in trained:
                message = (
                    f"this sample has the label '{label}', which the train split never uses. "
                    f"{suggest(label, trained)} If it is right, list all labels in the dataset's `labels`."
                )
                findings.error("unknown label", split.place(*use), message)
