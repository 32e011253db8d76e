"""What shows only in whole splits: duplicates, leaks, mixed contents and stray labels."""

import difflib
from collections.abc import Mapping
from itertools import combinations, pairwise, product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.content import CONTENTS
from workflow_lib.core.errors import suggest
from workflow_lib.core.findings import Findings
from workflow_lib.core.media import RobotStep
from workflow_lib.core.units import plural
from workflow_lib.shards.census import GROUP, NUMBER, TEXT, WHOLE, Fingerprints, SplitCensus

Policy = Literal["warn", "fail", "drop"]


def policy_for(split: str, policy: Policy) -> Policy:
    """Held-out splits stay as they were published."""
    return "warn" if policy == "drop" and split != "train" else policy


def find_duplicates(split: SplitCensus, findings: Findings, policy: Policy) -> None:
    repeats, originals = _repeats(split.fingerprints)
    if len(repeats):
        count = plural(len(repeats), "such repeat")
        message = f"same {split.subject} as {split.place_of_row(originals[0])} ({count} in this split)"
        _report(findings, "duplicate", split.place_of_row(repeats[0]), message, policy)


def find_leaks(splits: Mapping[str, SplitCensus], findings: Findings, policy: Policy) -> None:
    train_first = sorted(splits, key=lambda name: name != "train")
    shared = [(TEXT, next((split.subject for split in splits.values()), "")), (GROUP, "group")]
    if any(RobotStep.kind in split.census.kinds for split in splits.values()):
        shared = [(GROUP, "episode")]
    for (earlier, later), (column, what) in product(combinations(train_first, 2), shared):
        known, hashes = splits[earlier].fingerprints[:, column], splits[later].fingerprints[:, column]
        if len(leaked := among(hashes, known)):
            twin = splits[earlier].place_of_row(int(np.argmax(known == hashes[leaked[0]])))
            message = f"same {what} as {twin} ({len(leaked):,} of {len(hashes):,} in {later} also in {earlier})"
            _report(findings, "leak", splits[later].place_of_row(leaked[0]), message, policy_for(earlier, policy))


def records_to_drop(splits: Mapping[str, SplitCensus], duplicates: Policy, leaks: Policy) -> NDArray[np.int64]:
    """Their numbers in the train split, sorted."""
    if "train" not in splits:
        return np.empty(0, dtype=np.int64)
    train, rows = splits["train"].fingerprints, [np.empty(0, dtype=np.int64)]
    if duplicates == "drop":
        rows.append(_repeats(train)[0])
    for name, column in product(splits.keys() - {"train"}, (TEXT, GROUP)) if leaks == "drop" else ():
        rows.append(among(train[:, column], splits[name].fingerprints[:, column]))
    return np.unique(train[np.concatenate(rows), NUMBER])


def _repeats(fingerprints: Fingerprints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows that repeat an earlier one, and those earlier ones."""
    _, first, group = np.unique(fingerprints[:, WHOLE], return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[group] != np.arange(len(group)))
    return repeats, first[group[repeats]]


def among(hashes: NDArray[np.int64], known: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns the positions of the hashes that are known. 0 stands for no group."""
    return np.flatnonzero(np.isin(hashes, known) & (hashes != 0))


def _report(findings: Findings, kind: str, place: str, message: str, policy: Policy) -> None:
    if policy == "fail":
        findings.error(kind, place, f"{message}. Remove them, or set `{kind}s: drop`.")
    else:
        findings.warn(kind, place, message + "; they are dropped from training" * (policy == "drop"))


def find_mixed_kinds(splits: Mapping[str, SplitCensus], findings: Findings) -> None:
    places = {
        kind: split.place(*use) for split in reversed(list(splits.values())) for kind, use in split.census.kinds.items()
    }
    for (kind, place), (other, elsewhere) in pairwise(places.items()):
        message = f"holds {CONTENTS[kind].noun}, but {elsewhere} holds {CONTENTS[other].noun}."
        findings.error("mixed contents", place, f"{message} Give all files the same fields, or set `holds`.")


def find_mixed_forms(splits: Mapping[str, SplitCensus], findings: Findings) -> None:
    first: dict[str, tuple[SplitCensus, tuple[int, int]]] = {}
    for split in splits.values():
        first |= {form: (split, use) for form, use in split.census.forms.items() if form not in first}
    places = [(form, split.place(*use)) for form, (split, use) in first.items()]
    for form, place in places[1:]:
        usual, elsewhere = places[0]
        findings.error("wrong shape", place, f"has {form}, but {elsewhere} has {usual}. Make them agree.")


def find_lone_group(split: SplitCensus, findings: Findings) -> None:
    groups = split.fingerprints[:, GROUP]
    if len(groups) > 1 and groups[0] and (groups == groups[0]).all():
        message = f"all {len(groups):,} records from here on are one group, so they get no interval"
        findings.warn("one group", split.place_of_row(0), f"{message}. Check the document markers, or `group_by`.")


def find_lookalike_labels(split: SplitCensus, findings: Findings) -> None:
    """A label that is far rarer than one spelled nearly the same is likely a typing error."""
    labels = split.census.labels
    for label, count in labels.items():
        twins = (
            other for other in labels if other.lower() == label.lower() and (labels[other], other) > (count, label)
        )
        common = {
            other.lower(): other for other in (*(other for other in labels if labels[other] >= 10 * count), *twins)
        }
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
