"""Reports a dataset's duplicates and leaks, and marks the training records that a `drop` policy leaves out.

A duplicate repeats an earlier record of its split. A leak shares its input, or its group (such as a document or an
episode), with a record of another split. A fingerprint is a record's row of hashes of these.
"""

from collections.abc import Iterable
from itertools import combinations
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.findings import Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.core.media import RobotStep
from workflow_lib.shards.joins import HashColumn, SplitDatabase
from workflow_lib.shards.near_copies import NearCopyFinder
from workflow_lib.shards.stats import GROUP_HASH_COL, INPUT_HASH_COL, RECORD_NUMBER_COL, Fingerprints

DuplicatePolicy = Literal["warn", "fail", "drop"]
"""What to do about duplicates or leaks: warn of them, fail validation, or drop them from training."""


def find_duplicates(
    database: SplitDatabase, near: NearCopyFinder | None, split: str, findings: Findings, policy: DuplicatePolicy
) -> None:
    """Reports the first record that repeats an earlier one of its split and how many do, and so too for near copies."""
    policy = _policy_for(split, policy)

    def report(relation: str, noun: str) -> None:
        if pairs := database.summarize_pairs(split, split):
            message = f"{relation} {pairs.original_location} ({format_count(pairs.num_records, noun)} in this split)"
            _report(findings, "duplicate", pairs.location, message, policy)
            if policy == "drop":
                database.drop_pairs()

    database.pair_equal(split, split, "content_hash")
    report(f"same {database.splits[split].modality} as", "such repeat")
    if near:
        near.pair_similar(split, split)
        report("nearly the same text as", "such repeat")


def find_leaks(
    database: SplitDatabase, near: NearCopyFinder | None, findings: Findings, policy: DuplicatePolicy
) -> None:
    """Reports, for each pair of splits, the records that share an input or a group. Robot steps leak by episode."""
    for earlier, later in combinations(sorted(database.splits, key=lambda name: name != "train"), 2):
        _find_leaks_between(database, near, earlier, later, findings, _policy_for(earlier, policy))


def _find_leaks_between(
    database: SplitDatabase,
    near: NearCopyFinder | None,
    earlier: str,
    later: str,
    findings: Findings,
    policy: DuplicatePolicy,
) -> None:
    def report(relation: str) -> bool:
        if pairs := database.summarize_pairs(later, earlier):
            share = f"{pairs.num_records:,} of {database.splits[later].num_records:,} in {later} also in {earlier}"
            _report(findings, "leak", pairs.location, f"{relation} {pairs.original_location} ({share})", policy)
        return bool(pairs)

    columns: dict[HashColumn, str] = {"input_hash": database.splits[earlier].modality, "group_hash": "group"}
    if RobotStep.kind in database.splits[earlier].stats.kinds:
        columns = {"group_hash": "episode"}
    for column, what in columns.items():
        database.pair_equal(later, earlier, column)
        if report(f"same {what} as") and policy == "drop":
            database.pair_equal(earlier, later, column)  # every training copy, and not only the first
            database.drop_pairs()
    if near:
        near.pair_similar(later, earlier)
        if report("nearly the same text as") and policy == "drop":
            database.drop_pairs("original")
    if near and earlier == "train":
        near.pair_contained(later, earlier)
        if report("its text is inside") and policy == "drop":
            database.drop_pairs("original")


def _policy_for(split: str, policy: DuplicatePolicy) -> DuplicatePolicy:
    """Returns the policy for one split. `drop` becomes `warn` for held-out splits, which must stay as published."""
    return "warn" if policy == "drop" and split != "train" else policy


def _report(findings: Findings, kind: str, location: str, message: str, policy: DuplicatePolicy) -> None:
    if policy == "fail":
        findings.error(kind, location, f"{message}. Remove them, or set `{kind}s: drop`.")
    else:
        dropped = "the matching records of train" if kind == "leak" else "they"
        findings.warn(
            kind, location, f"{message}; {dropped} are dropped from training" if policy == "drop" else message
        )


def find_held_out_records(train: Fingerprints, held_out: Iterable[Fingerprints]) -> NDArray[np.int64]:
    """Returns the sorted numbers of the training records whose input or group is in one of the held-out tables."""
    rows = [np.empty(0, dtype=np.intp)]
    for table in held_out:
        rows += [find_known_hashes(train[:, column], table[:, column]) for column in (INPUT_HASH_COL, GROUP_HASH_COL)]
    return np.unique(train[np.concatenate(rows), RECORD_NUMBER_COL])


def find_known_hashes(hashes: NDArray[np.int64], known: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns the positions of the `hashes` that are in `known`. The hash 0, which means no group, never matches."""
    return np.flatnonzero(np.isin(hashes, known) & (hashes != 0))
