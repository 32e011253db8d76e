"""Scores predicted labels against the records' reference labels, with accuracy and F1."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.content import LabelledText
from workflow_lib.core.formatting import join_with_and
from workflow_lib.core.records import Record
from workflow_lib.scoring.calibration import JudgedPredictions
from workflow_lib.scoring.classification import compute_classification_metrics
from workflow_lib.scoring.label_issues import LabelIssue
from workflow_lib.scoring.resampling import bootstrap_f1_interval
from workflow_lib.scoring.scorecard import RecordScore, sum_by_group
from workflow_lib.tasks.base import Head, Scorer
from workflow_lib.tasks.predictions import read_predictions

MAX_CONFUSIONS_SHOWN = 10
"""The most pairs of a true and a wrongly predicted label that `analyse` returns."""


class ClassificationScorer(Scorer):
    """Scores the `classification` task. The primary metric is accuracy.

    `gold` is a split's records, `predictions` is a JSON Lines file with a line for each of them, and `metrics` is the
    result of `score`.
    """

    def score(self, gold: Iterable[Record[LabelledText]], predictions: Path) -> dict[str, Any]:
        """Returns the accuracy with its bootstrap interval, the macro F1, and each label's scores."""
        records, labels = list(gold), [row["label"] for row in read_predictions(predictions)]
        scores = compute_classification_metrics(zip((record.content.label for record in records), labels, strict=True))
        # With one gold and one predicted label a record, F1 is accuracy.
        units = [(int(right), 2 * int(count)) for right, count in sum_by_group(self.terms(records, predictions))]
        return scores | {"accuracy_interval": bootstrap_f1_interval(units)}

    def warnings(self, gold: Iterable[Record[LabelledText]], predictions: Path, head: Head) -> Iterator[str]:
        """Warns if the split has labels that the model lacks, or if the model predicted a single label throughout."""
        expected = {record.content.label for record in gold}
        if unknown := sorted(expected - set(head.labels)):
            yield f"The model has no label {join_with_and(unknown)}, so those records all count as wrong."
        if len(predicted := {row["label"] for row in read_predictions(predictions)}) == 1 < len(expected):
            yield f"Every record was given the label {predicted.pop()}."

    def terms(self, gold: Iterable[Record[LabelledText]], predictions: Path) -> Iterator[RecordScore]:
        """Yields each record's numerator and denominator of the accuracy: whether its label was right, and 1."""
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(record, record.content.label == row["label"], 1)

    def analyse(self, gold: Iterable[Record], predictions: Path, trained_on: Iterable[Record]) -> dict[str, Any]:
        """Returns the most frequent mistakes under `confused`, as rows of true label, predicted label and count."""
        pairs = zip(gold, read_predictions(predictions), strict=True)
        confused = Counter((record.content.label, row["label"]) for record, row in pairs)
        mistakes = [[*labels, count] for labels, count in confused.most_common() if labels[0] != labels[1]]
        return {"confused": mistakes[:MAX_CONFUSIONS_SHOWN]}

    def find_label_issues(self, gold: Iterable[Record], predictions: Path) -> Iterator[LabelIssue]:
        """Yields each record that was given another label, with the model's confidence in that label."""
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            if (content := record.content).label != row["label"]:
                yield LabelIssue(record, content.comparable_texts[0], content.label, row["label"], row["confidence"])

    def judge_predictions(self, gold: Iterable[Record], predictions: Path) -> JudgedPredictions:
        """Returns each predicted label's confidence, and whether it is right."""
        is_correct = [bool(term.value) for term in self.terms(gold, predictions)]
        return JudgedPredictions(
            [row["confidence"] for row in read_predictions(predictions)], is_correct, len(is_correct)
        )

    def interval(self, metrics: dict[str, Any]) -> list[float] | None:
        """Returns the lower and the upper bound of the accuracy's bootstrap confidence interval."""
        interval: list[float] | None = metrics["accuracy_interval"]
        return interval

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Returns the summary metrics: accuracy and macro F1."""
        return {"accuracy": metrics["accuracy"], "macro F1": metrics["macro_f1"]}

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        """Returns the `precision`, `recall`, `f1` and `support` of each label, for a table in the report."""
        return dict(metrics["by_label"])
