"""Accuracy and F1, against the gold records."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.content import LabelledText
from workflow_lib.core.records import Record
from workflow_lib.core.units import in_words
from workflow_lib.scoring.classes import score_classes
from workflow_lib.scoring.resampling import f1_interval
from workflow_lib.scoring.scorecard import Term, units_of
from workflow_lib.tasks.base import Head, Scorer
from workflow_lib.tasks.predictions import read_predictions

LISTED_CONFUSIONS = 10


class ClassScorer(Scorer):
    def score(self, gold: Iterable[Record[LabelledText]], predictions: Path) -> dict[str, Any]:
        records, labels = list(gold), [row["label"] for row in read_predictions(predictions)]
        scores = score_classes(zip((record.content.label for record in records), labels, strict=True))
        # With one gold and one predicted label a record, F1 is accuracy.
        units = [(int(right), 2 * int(count)) for right, count in units_of(self.terms(records, predictions))]
        return scores | {"accuracy_interval": f1_interval(units)}

    def warnings(self, gold: Iterable[Record[LabelledText]], predictions: Path, head: Head) -> Iterator[str]:
        expected = {record.content.label for record in gold}
        if unknown := sorted(expected - set(head.labels)):
            yield f"The model has no label {in_words(unknown)}, so those records all count as wrong."
        if len(predicted := {row["label"] for row in read_predictions(predictions)}) == 1 < len(expected):
            yield f"Every record was given the label {predicted.pop()}."

    def terms(self, gold: Iterable[Record[LabelledText]], predictions: Path) -> Iterator[Term]:
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            yield Term(record, record.content.label == row["label"], 1)

    def analyse(self, gold: Iterable[Record], predictions: Path, trained_on: Iterable[Record]) -> dict[str, Any]:
        pairs = zip(gold, read_predictions(predictions), strict=True)
        confused = Counter((record.content.label, row["label"]) for record, row in pairs)
        mistakes = [[*labels, count] for labels, count in confused.most_common() if labels[0] != labels[1]]
        return {"confused": mistakes[:LISTED_CONFUSIONS]}

    def interval(self, metrics: dict[str, Any]) -> list[float] | None:
        interval: list[float] | None = metrics["accuracy_interval"]
        return interval

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        return {"accuracy": metrics["accuracy"], "macro F1": metrics["macro_f1"]}

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        return dict(metrics["by_label"])
