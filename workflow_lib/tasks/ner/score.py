"""Scores predicted entities against the gold records, which no tokenizer has touched."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.formatting import join_with_and
from workflow_lib.core.records import Record
from workflow_lib.scoring.entities import (
    EntityPrediction,
    check_entity_types_overlap,
    collect_entity_types,
    compute_entity_metrics,
    entity_warnings,
)
from workflow_lib.scoring.entity_errors import analyze_entity_errors
from workflow_lib.scoring.scorecard import RecordScore
from workflow_lib.tasks.base import Head, Scorer
from workflow_lib.tasks.ner.predictions import read_predicted_entities


class NerScorer(Scorer):
    analysis_template = "entity_mistakes.html"

    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        return compute_entity_metrics(_pair_with_predictions(gold, predictions))

    def warnings(self, gold: Iterable[Record], predictions: Path, head: Head) -> Iterator[str]:
        (expected, predicted), known = (
            collect_entity_types(_pair_with_predictions(gold, predictions)),
            head.details["types"],
        )
        check_entity_types_overlap(expected, known, "the model's")
        yield from entity_warnings(expected, predicted)
        if unknown := sorted(expected - set(known)):
            yield f"The model has no type {join_with_and(unknown)}, so those entities all count as missed."

    def terms(self, gold: Iterable[Record], predictions: Path) -> Iterator[RecordScore]:
        for record, predicted in _pair_with_predictions(gold, predictions):
            expected, found = set(record.content.spans), set(predicted.spans)
            yield RecordScore(record, 2 * len(expected & found), len(expected) + len(found))

    def analyse(self, gold: Iterable[Record], predictions: Path, trained_on: Iterable[Record]) -> dict[str, Any]:
        return analyze_entity_errors(
            _pair_with_predictions(gold, predictions), (record.content for record in trained_on)
        )

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        lenient = metrics["lenient"]
        return {
            "F1": lenient["f1"],
            "precision": lenient["precision"],
            "recall": lenient["recall"],
            "strict F1": metrics["strict"]["f1"],
        }

    def interval(self, metrics: dict[str, Any]) -> list[float] | None:
        interval: list[float] | None = metrics["lenient"]["f1_interval"]
        return interval

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        lenient = metrics["lenient"]
        totals = {"macro average": lenient["macro"], "any overlap": metrics["overlap"]}
        columns = ("precision", "recall", "f1", "support")
        return {name: {key: row[key] for key in columns} for name, row in (lenient["by_type"] | totals).items()}


def _pair_with_predictions(gold: Iterable[Record], predictions: Path) -> Iterator[EntityPrediction]:
    for record, predicted in zip(gold, read_predicted_entities(predictions), strict=True):
        yield EntityPrediction(record, predicted)
