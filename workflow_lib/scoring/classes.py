"""Accuracy and F1 of class labels."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import Any


def score_classes(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """From gold and predicted labels. The macro average is over the labels that either side has."""
    gold, predicted, correct = Counter[str](), Counter[str](), Counter[str]()
    for right, given in pairs:
        gold[right] += 1
        predicted[given] += 1
        correct[right] += right == given
    by_label = {
        label: {
            "precision": correct[label] / max(predicted[label], 1),
            "recall": correct[label] / max(gold[label], 1),
            "f1": 2 * correct[label] / (gold[label] + predicted[label]),
            "support": gold[label],
        }
        for label in sorted(gold | predicted)
    }
    return {
        "accuracy": correct.total() / gold.total(),
        "macro_f1": fmean(row["f1"] for row in by_label.values()),
        "support": gold.total(),
        "by_label": by_label,
    }
