"""Accuracy and F1, against the gold records."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workflow_lib.core.content import LabelledText
from workflow_lib.core.records import Record
from workflow_lib.scoring.classes import score_classes
from workflow_lib.scoring.resampling import Comparison, f1_interval, paired_test
from workflow_lib.tasks.base import Scorer, read_predictions


class ClassScorer(Scorer):
    def score(self, gold: Iterable[Record[LabelledText]], predictions: Path) -> dict[str, Any]:
        records, labels = list(gold), [row["label"] for row in read_predictions(predictions)]
        scores = score_classes(zip((record.content.label for record in records), labels, strict=True))
        return scores | {"accuracy_interval": f1_interval(_units(records, predictions))}

    def compare(self, gold: Iterable[Record[LabelledText]], predictions: Path, others: Path) -> Comparison:
        records = list(gold)
        return paired_test(_units(records, predictions), _units(records, others))

    def interval(self, metrics: dict[str, Any]) -> list[float] | None:
        interval: list[float] | None = metrics["accuracy_interval"]
        return interval

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        return {"accuracy": metrics["accuracy"], "macro F1": metrics["macro_f1"]}

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        return dict(metrics["by_label"])


def _units(records: list[Record[LabelledText]], predictions: Path) -> list[list[int]]:
    """With one gold and one predicted label a record, F1 is accuracy."""
    units: dict[str | int, list[int]] = {}
    for record, row in zip(records, read_predictions(predictions), strict=True):
        unit = units.setdefault(record.group or record.number, [0, 0])
        unit[0] += record.content.label == row["label"]
        unit[1] += 2
    return list(units.values())
