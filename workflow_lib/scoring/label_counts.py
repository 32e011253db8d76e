"""Counts by label, and the precision, recall and F1 that follow from them."""

from collections import Counter
from collections.abc import Collection
from statistics import fmean
from typing import Any

from workflow_lib.core.tagged_text import Span


class LabelCounts:
    def __init__(self) -> None:
        self.gold = Counter[str]()
        self.predicted = Counter[str]()
        self.correct = Counter[str]()

    def add(self, gold: Collection[Span], predicted: Collection[Span], correct: Collection[Span]) -> None:
        for counter, spans in ((self.gold, gold), (self.predicted, predicted), (self.correct, correct)):
            for span in spans:
                counter[span.label] += 1

    def micro_average(self) -> dict[str, Any]:
        return _precision_recall_f1(self.correct.total(), self.predicted.total(), self.gold.total())

    def per_label(self) -> dict[str, dict[str, Any]]:
        labels = sorted(self.gold | self.predicted)
        return {
            label: _precision_recall_f1(self.correct[label], self.predicted[label], self.gold[label])
            for label in labels
        }

    def macro_average(self) -> dict[str, Any]:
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
