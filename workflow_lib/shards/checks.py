"""What shows only in whole splits: duplicates, leaks, mixed contents and stray labels."""

import difflib
from collections.abc import Mapping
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


def policy_for(split: str, policy: DuplicatePolicy) -> DuplicatePolicy:
    """Held-out splits stay as they were published."""
    return "warn" if policy == "drop" and split != "train" else policy


def find_duplicates(split: SplitStats, findings: Findings, policy: DuplicatePolicy) -> None:
    repeats, originals = _find_repeated_rows(split.fingerprints)
    if len(repeats):
        count = format_count(len(repeats), "such repeat")
        message = f"same {split.modality} as {split.row_location(originals[0])} ({count} in this split)"
        _report(findings, "duplicate", split.row_location(repeats[0]), message, policy)


def find_leaks(splits: Mapping[str, SplitStats], findings: Findings, policy: DuplicatePolicy) -> None:
    train_first = sorted(splits, key=lambda name: name != "train")
    shared = [(INPUT_HASH_COL, next((split.modality for split in splits.values()), "")), (GROUP_HASH_COL, "group")]
    if any(RobotStep.kind in split.stats.kinds for split in splits.values()):
        shared = [(GROUP_HASH_COL, "episode")]
    for (earlier, later), (column, what) in product(combinations(train_first, 2), shared):
        known, hashes = splits[earlier].fingerprints[:, column], splits[later].fingerprints[:, column]
        if len(leaked := find_known_hashes(hashes, known)):
            twin = splits[earlier].row_location(int(np.argmax(known == hashes[leaked[0]])))
            message = f"same {what} as {twin} ({len(leaked):,} of {len(hashes):,} in {later} also in {earlier})"
            _report(findings, "leak", splits[later].row_location(leaked[0]), message, policy_for(earlier, policy))


def records_to_drop(
    splits: Mapping[str, SplitStats], duplicates: DuplicatePolicy, leaks: DuplicatePolicy
) -> NDArray[np.int64]:
    """Their numbers in the train split, sorted."""
    if "train" not in splits:
        return np.empty(0, dtype=np.int64)
    train, rows = splits["train"].fingerprints, [np.empty(0, dtype=np.int64)]
    if duplicates == "drop":
        rows.append(_find_repeated_rows(train)[0])
    for name, column in product(splits.keys() - {"train"}, (INPUT_HASH_COL, GROUP_HASH_COL)) if leaks == "drop" else ():
        rows.append(find_known_hashes(train[:, column], splits[name].fingerprints[:, column]))
    return np.unique(train[np.concatenate(rows), RECORD_NUMBER_COL])


def _find_repeated_rows(fingerprints: Fingerprints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows that repeat an earlier one, and those earlier ones."""
    _, first, group = np.unique(fingerprints[:, RECORD_HASH_COL], return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[group] != np.arange(len(group)))
    return repeats, first[group[repeats]]


def find_known_hashes(hashes: NDArray[np.int64], known: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns the positions of the hashes that are known. 0 stands for no group."""
    return np.flatnonzero(np.isin(hashes, known) & (hashes != 0))


def _report(findings: Findings, kind: str, place: str, message: str, policy: DuplicatePolicy) -> None:
    if policy == "fail":
        findings.error(kind, place, f"{message}. Remove them, or set `{kind}s: drop`.")
    else:
        findings.warn(kind, place, message + "; they are dropped from training" * (policy == "drop"))


def find_mixed_kinds(splits: Mapping[str, SplitStats], findings: Findings) -> None:
    places = {
        kind: split.location(*use)
        for split in reversed(list(splits.values()))
        for kind, use in split.stats.kinds.items()
    }
    for (kind, place), (other, elsewhere) in pairwise(places.items()):
        message = (
            f"holds {CONTENT_TYPES[kind].display_name}, but {elsewhere} holds {CONTENT_TYPES[other].display_name}."
        )
        findings.error("mixed contents", place, f"{message} Give all files the same fields, or set `holds`.")


def find_mixed_shapes(splits: Mapping[str, SplitStats], findings: Findings) -> None:
    first: dict[str, tuple[SplitStats, tuple[int, int]]] = {}
    for split in splits.values():
        first |= {form: (split, use) for form, use in split.stats.forms.items() if form not in first}
    places = [(form, split.location(*use)) for form, (split, use) in first.items()]
    for form, place in places[1:]:
        usual, elsewhere = places[0]
        findings.error("wrong shape", place, f"has {form}, but {elsewhere} has {usual}. Make them agree.")


def find_single_group(split: SplitStats, findings: Findings) -> None:
    groups = split.fingerprints[:, GROUP_HASH_COL]
    if len(groups) > 1 and groups[0] and (groups == groups[0]).all():
        message = f"all {len(groups):,} records from here on are one group, so they get no interval"
        findings.warn("one group", split.row_location(0), f"{message}. Check the document markers, or `group_by`.")


def find_misspelled_labels(split: SplitStats, findings: Findings) -> None:
    """A label that is far rarer than one spelled nearly the same is likely a typing error."""
    labels = split.stats.labels
    for label, count in labels.items():
        twins = (
            other for other in labels if other.lower() == label.lower() and (labels[other], other) > (count, label)
        )
        common = {
            other.lower(): other for other in (*(other for other in labels if labels[other] >= 10 * count), *twins)
        }
        for nearest in difflib.get_close_matches(label.lower(), common, n=1, cutoff=0.8):
            message = f"this sample has the rare label '{label}'. Did you mean '{common[nearest]}'?"
            findings.warn("rare label", split.location(*split.stats.first_use[label]), message)


def find_labels_missing_from_train(splits: Mapping[str, SplitStats], findings: Findings) -> None:
    trained = splits["train"].stats.labels
    for split in splits.values():
        for label, use in split.stats.first_use.items():
            if label not in trained:
                message = (
                    f"this sample has the label '{label}', which the train split never uses. "
                    f"{did_you_mean(label, trained)} If it is right, list all labels in the dataset's `labels`."
                )
                findings.error("unknown label", split.location(*use), message)
