"""Counts gold, predicted and correct items by label, and computes precision, recall and F1 from the counts.

`support` is the number of gold items. A score whose denominator is 0 is 0.
"""

from collections import Counter
from collections.abc import Collection
from statistics import fmean
from typing import Any

from workflow_lib.core.tagged_text import Span


class LabelCounts:
    """Holds three counters by label: of the gold items, the predicted items, and the correctly predicted items."""

    def __init__(self) -> None:
        self.gold, self.predicted, self.correct = Counter[str](), Counter[str](), Counter[str]()

    def add(self, gold: Collection[Span], predicted: Collection[Span], correct: Collection[Span]) -> None:
        """Counts the spans of one sentence by their labels."""
        for counter, spans in ((self.gold, gold), (self.predicted, predicted), (self.correct, correct)):
            for span in spans:
                counter[span.label] += 1

    def micro_average(self) -> dict[str, Any]:
        """Returns `precision`, `recall`, `f1` and `support` over all items together."""
        return _precision_recall_f1(self.correct.total(), self.predicted.total(), self.gold.total())

    def per_label(self) -> dict[str, dict[str, Any]]:
        """Returns `precision`, `recall`, `f1` and `support` for each label that is gold or was predicted."""
        labels = sorted(self.gold | self.predicted)
        return {key: _precision_recall_f1(self.correct[key], self.predicted[key], self.gold[key]) for key in labels}

    def macro_average(self) -> dict[str, Any]:
        """Returns the unweighted means of the labels' scores, and the total `support`."""
        rows = list(self.per_label().values()) or [self.micro_average()]
        means = {key: fmean(row[key] for row in rows) for key in ("precision", "recall", "f1")}
        return {**means, "support": self.gold.total()}


def _precision_recall_f1(correct: int, predicted: int, gold: int) -> dict[str, Any]:
    return {
        "precision": correct / predicted if predicted else 0.0,
        "recall": correct / gold if gold else 0.0,
        "f1": 2 * correct / (predicted + gold) if correct else 0.0,
        "support": gold,
    }
