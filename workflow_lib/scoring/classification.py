"""Computes the accuracy and F1 of predicted class labels."""

from collections.abc import Iterable
from typing import Any

from workflow_lib.scoring.label_counts import LabelCounts


def compute_classification_metrics(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Returns accuracy, macro F1 and per-label scores for (gold, predicted) pairs, over the labels of either side.

    The keys are `accuracy`, `macro_f1`, `support` (the number of pairs) and `by_label`. Scores run from 0 to 1.
    """
    counts = LabelCounts()
    for gold, predicted in pairs:
        counts.gold[gold] += 1
        counts.predicted[predicted] += 1
        counts.correct[gold] += gold == predicted
    return {
        "accuracy": counts.micro_average()["recall"],
        "macro_f1": counts.macro_average()["f1"],
        "support": counts.gold.total(),
        "by_label": counts.per_label(),
    }
