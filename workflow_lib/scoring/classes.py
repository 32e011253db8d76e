"""Accuracy and F1 of class labels."""

from collections.abc import Iterable
from typing import Any

from workflow_lib.scoring.tally import Tally


def score_classes(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """From gold and predicted labels. The macro average is over the labels that either side has."""
    tally = Tally()
    for right, given in pairs:
        tally.gold[right] += 1
        tally.predicted[given] += 1
        tally.correct[right] += right == given
    return {
        "accuracy": tally.micro()["recall"],
        "macro_f1": tally.macro()["f1"],
        "support": tally.gold.total(),
        "by_label": tally.by_type(),
    }
