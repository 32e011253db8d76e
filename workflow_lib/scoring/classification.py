"""Accuracy and F1 of class labels."""

from collections.abc import Iterable
from typing import Any

from workflow_lib.scoring.label_counts import LabelCounts


def compute_classification_metrics(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """From gold and predicted labels. The macro average is over the labels that either side has."""
    tally = LabelCounts()
    for right, given in pairs:
        tally.gold[right] += 1
        tally.predicted[given] += 1
        tally.correct[right] += right == given
    return {
        "accuracy": tally.micro_average()["recall"],
        "macro_f1": tally.macro_average()["f1"],
        "support": tally.gold.total(),
        "by_label": tally.per_label(),
    }
