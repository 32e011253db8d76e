"""Finds the problems that show only in whole splits: duplicates, leaks, mixed contents and stray labels.

The `find_` functions that take `findings` add their errors and warnings to it.
The checks compare fingerprints: one row for each record, with hashes of its input, its whole content and its group
(such as a document or an episode).
"""

import difflib
from collections.abc import Iterable, Mapping
from itertools import combinations, pairwise, product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.content import CONTENT_TYPES
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.core.media import RobotStep
from workflow_lib.shards.stats import (
    GROUP_HASH_COL,
    INPUT_HASH_COL,
    RECORD_HASH_COL,
    RECORD_NUMBER_COL,
    Fingerprints,
    SplitStats,
)

DuplicatePolicy = Literal["warn", "fail", "drop"]
"""What to do about duplicates or leaks: warn of them, fail validation, or drop them from training."""


def policy_for(split: str, policy: DuplicatePolicy) -> DuplicatePolicy:
    """Returns the policy for one split. `drop` becomes `warn` for held-out splits, which must stay as published."""
    return "warn" if policy == "drop" and split != "train" else policy


def find_duplicates(split: SplitStats, findings: Findings, policy: DuplicatePolicy) -> None:
    """Reports the first record whose whole content repeats that of an earlier one in its split, and how many do."""
    repeats, originals = _find_repeated_rows(split)
    if len(repeats):
        count = format_count(len(repeats), "such repeat")
        message = f"same {split.modality} as {split.row_location(originals[0])} ({count} in this split)"
        _report(findings, "duplicate", split.row_location(repeats[0]), message, policy)


def find_leaks(splits: Mapping[str, SplitStats], findings: Findings, policy: DuplicatePolicy) -> None:
    """Reports, for each pair of splits, the records that share an input or a group. Robot steps leak by episode.

    Between two held-out splits, the policy `drop` only warns.
    """
    train_first = sorted(splits, key=lambda name: name != "train")
    columns = [(INPUT_HASH_COL, next((split.modality for split in splits.values()), "")), (GROUP_HASH_COL, "group")]
    if any(RobotStep.kind in split.stats.kinds for split in splits.values()):
        columns = [(GROUP_HASH_COL, "episode")]
    for (earlier, later), (column, what) in product(combinations(train_first, 2), columns):
        known, hashes = splits[earlier].fingerprints[:, column], splits[later].fingerprints[:, column]
        if len(leaked := find_known_hashes(hashes, known)):
            original = splits[earlier].row_location(int(np.argmax(known == hashes[leaked[0]])))
            message = f"same {what} as {original} ({len(leaked):,} of {len(hashes):,} in {later} also in {earlier})"
            _report(findings, "leak", splits[later].row_location(leaked[0]), message, policy_for(earlier, policy))


def records_to_drop(
    splits: Mapping[str, SplitStats], duplicates: DuplicatePolicy, leaks: DuplicatePolicy
) -> NDArray[np.int64]:
    """Returns the sorted numbers of the train split's records that a `drop` policy leaves out of training."""
    if "train" not in splits:
        return np.empty(0, dtype=np.int64)
    train, rows = splits["train"].fingerprints, [np.empty(0, dtype=np.int64)]
    if duplicates == "drop":
        rows.append(_find_repeated_rows(splits["train"])[0])
    dropped = train[np.concatenate(rows), RECORD_NUMBER_COL]
    held_out = [split.fingerprints for name, split in splits.items() if name != "train" and leaks == "drop"]
    return np.union1d(dropped, find_held_out_records(train, held_out))


def find_held_out_records(train: Fingerprints, held_out: Iterable[Fingerprints]) -> NDArray[np.int64]:
    """Returns the sorted numbers of the training records whose input or group is in one of the held-out tables."""
    rows = [np.empty(0, dtype=np.intp)]
    for table in held_out:
        rows += [find_known_hashes(train[:, column], table[:, column]) for column in (INPUT_HASH_COL, GROUP_HASH_COL)]
    return np.unique(train[np.concatenate(rows), RECORD_NUMBER_COL])


def _find_repeated_rows(split: SplitStats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns the fingerprint rows that repeat an earlier row, and the row that each one repeats."""
    _, first, inverse = np.unique(split.fingerprints[:, RECORD_HASH_COL], return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[inverse] != np.arange(len(inverse)))
    return repeats, first[inverse[repeats]]


def find_known_hashes(hashes: NDArray[np.int64], known: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns the positions of the `hashes` that are in `known`. The hash 0, which means no group, never matches."""
    return np.flatnonzero(np.isin(hashes, known) & (hashes != 0))


def _report(findings: Findings, kind: str, location: str, message: str, policy: DuplicatePolicy) -> None:
    if policy == "fail":
        findings.error(kind, location, f"{message}. Remove them, or set `{kind}s: drop`.")
    else:
        findings.warn(kind, location, f"{message}; they are dropped from training" if policy == "drop" else message)


def find_mixed_kinds(splits: Mapping[str, SplitStats], findings: Findings) -> None:
    """Reports an error if the records are of more than one kind, such as conversations and plain text."""
    last_to_first = reversed(list(splits.values()))  # so that the earliest split's location wins
    locations = {kind: split.location(*use) for split in last_to_first for kind, use in split.stats.kinds.items()}
    for (kind, location), (other, elsewhere) in pairwise(locations.items()):
        message = f"holds {CONTENT_TYPES[kind].display_name}, but {elsewhere} holds {CONTENT_TYPES[other].display_name}"
        findings.error("mixed contents", location, f"{message}. Give all files the same fields, or set `holds`.")


def find_mixed_shapes(splits: Mapping[str, SplitStats], findings: Findings) -> None:
    """Reports an error for each shape of record, such as a robot's set of cameras, that differs from the first one."""
    first: dict[str, tuple[SplitStats, tuple[int, int]]] = {}
    for split in splits.values():
        first |= {shape: (split, use) for shape, use in split.stats.forms.items() if shape not in first}
    locations = [(shape, split.location(*use)) for shape, (split, use) in first.items()]
    for shape, location in locations[1:]:
        usual, elsewhere = locations[0]
        findings.error("wrong shape", location, f"has {shape}, but {elsewhere} has {usual}. Make them agree.")


def find_single_group(split: SplitStats, findings: Findings) -> None:
    """Warns if all of a split's records are in one group, since its scores then get no confidence interval."""
    groups = split.fingerprints[:, GROUP_HASH_COL]
    if len(groups) > 1 and groups[0] and (groups == groups[0]).all():
        message = f"all {len(groups):,} records from here on are one group, so they get no interval"
        findings.warn("one group", split.row_location(0), f"{message}. Check the document markers, or `group_by`.")


def find_misspelled_labels(split: SplitStats, findings: Findings) -> None:
    """Warns of a label that nearly matches one ten times as common, or differs only in case from a commoner one."""
    labels = split.stats.labels
    for label, count in labels.items():
        same_letters = (other for other in labels if other.lower() == label.lower())
        common = {other.lower(): other for other in labels if labels[other] >= 10 * count}
        common |= {other.lower(): other for other in same_letters if (labels[other], other) > (count, label)}
        for nearest in difflib.get_close_matches(label.lower(), common, n=1, cutoff=0.8):
            message = f"this sample has the rare label '{label}'. Did you mean '{common[nearest]}'?"
            findings.warn("rare label", split.location(*split.stats.first_use[label]), message)


def find_labels_missing_from_train(splits: Mapping[str, SplitStats], findings: Findings) -> None:
    """Reports an error for each label of a held-out split that the train split never uses."""
    trained = splits["train"].stats.labels
    for split in splits.values():
        for label, use in split.stats.first_use.items():
            if label not in trained:
                problem = f"this sample has the label '{label}', which the train split never uses."
                hint = f"{did_you_mean(label, trained)} If it is right, list all labels in the dataset's `labels`."
                findings.error("unknown label", split.location(*use), f"{problem} {hint}")
