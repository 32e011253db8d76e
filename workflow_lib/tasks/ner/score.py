"""Scores predicted entities against the reference records, which no tokenizer has touched.

Lenient matching needs an entity's type and boundaries to be right. Strict matching also leaves out the entities whose
tags break the tag scheme, which are called ill-formed.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.formatting import join_with_and
from workflow_lib.core.records import Record
from workflow_lib.scoring import entities
from workflow_lib.scoring.calibration import JudgedPredictions
from workflow_lib.scoring.entity_errors import analyze_entity_errors
from workflow_lib.scoring.label_issues import LabelIssue, find_entity_issues
from workflow_lib.scoring.scorecard import RecordScore
from workflow_lib.tasks.base import Head, Scorer
from workflow_lib.tasks.ner import NerSettings
from workflow_lib.tasks.ner.predictions import read_predicted_entities


class NerScorer(Scorer):
    """Scores the `ner` task. The primary metric is the lenient F1, in which ill-formed entities count as predicted."""

    analysis_template = "entity_mistakes.html"
    """The HTML template with which the report shows the result of `analyse`."""

    def __init__(self, settings: NerSettings) -> None:
        self._settings = settings

    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        """Returns the entity precision, recall and F1 under lenient, strict and any-overlap matching."""
        return entities.compute_entity_metrics(_pair_with_predictions(gold, predictions))

    def warnings(self, gold: Iterable[Record], predictions: Path, head: Head) -> Iterator[str]:
        """Warns if either side has no entity, or the model lacks some types. Raises if the model has none of them."""
        expected, predicted = entities.collect_entity_types(_pair_with_predictions(gold, predictions))
        known = self._settings.rename_labels(head.details["types"])
        entities.check_entity_types_overlap(expected, known, "the model's")
        yield from entities.entity_warnings(expected, predicted)
        if unknown := sorted(expected - known):
            yield f"The model has no type {join_with_and(unknown)}, so those entities all count as missed."

    def terms(self, gold: Iterable[Record], predictions: Path) -> Iterator[RecordScore]:
        """Yields each record's part in F1: twice its correct entities, over its reference and predicted entities."""
        return map(entities.score_record, _pair_with_predictions(gold, predictions))

    def analyse(self, gold: Iterable[Record], predictions: Path, trained_on: Iterable[Record]) -> dict[str, Any]:
        """Returns the kinds of mistakes and examples of them, for the report."""
        return analyze_entity_errors(_pair_with_predictions(gold, predictions), (train.content for train in trained_on))

    def find_label_issues(self, gold: Iterable[Record], predictions: Path) -> Iterator[LabelIssue]:
        """Yields each place where the predicted entities differ from the gold ones."""
        return find_entity_issues(list(_pair_with_predictions(gold, predictions)))

    def judge_predictions(self, gold: Iterable[Record], predictions: Path) -> JudgedPredictions:
        """Returns each predicted entity's confidence, and whether its type and boundaries are right."""
        parts = []
        for record, predicted, confidences in _pair_with_predictions(gold, predictions):
            spans, expected = predicted.spans, set(record.content.spans)
            judged = [confidences[span] for span in spans], [span in expected for span in spans]
            parts.append(JudgedPredictions(*judged, len(expected)))
        return JudgedPredictions.concat(parts)

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Returns the summary metrics: the lenient F1, precision and recall, and the strict F1."""
        f1, precision, recall = (metrics["lenient"][key] for key in ("f1", "precision", "recall"))
        return {"F1": f1, "precision": precision, "recall": recall, "strict F1": metrics["strict"]["f1"]}

    def interval(self, metrics: dict[str, Any]) -> list[float] | None:
        """Returns the bootstrap confidence interval of the lenient F1."""
        interval: list[float] | None = metrics["lenient"]["f1_interval"]
        return interval

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        """Returns a table with a row for each entity type, for their macro average, and for any-overlap matching."""
        lenient = metrics["lenient"]
        totals = {"macro average": lenient["macro"], "any overlap": metrics["overlap"]}
        columns = ("precision", "recall", "f1", "support")
        return {name: {key: row[key] for key in columns} for name, row in (lenient["by_type"] | totals).items()}


def _pair_with_predictions(gold: Iterable[Record], predictions: Path) -> Iterator[entities.EntityPrediction]:
    for record, predicted in zip(gold, read_predicted_entities(predictions), strict=True):
        yield entities.pair_prediction(record, *predicted)
