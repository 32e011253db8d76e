"""Finds the problems that show only in whole splits: mixed contents, a single group and stray labels.

Each function adds its errors and warnings to `findings`.
"""

import difflib
from collections.abc import Mapping
from itertools import pairwise

from workflow_lib.core.content import CONTENT_TYPES
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.shards.joins import SplitDatabase
from workflow_lib.shards.stats import SplitStats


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


def find_single_group(database: SplitDatabase, split: str, findings: Findings) -> None:
    """Warns if all of a split's records are in one group, since its scores then get no confidence interval."""
    columns = "count(*), min(number), min(group_hash), max(group_hash)"
    count, first, lowest, highest = database.fetch_row(f"SELECT {columns} FROM {database.get_table(split)}")
    if count > 1 and lowest and lowest == highest:
        message = f"all {count:,} records from here on are one group, so they get no interval"
        findings.warn(
            "one group", database.locate(split, first), f"{message}. Check the document markers, or `group_by`."
        )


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
