"""Scores predicted entities against the gold records, which no tokenizer has touched."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.records import Record, Span, TaggedText
from workflow_lib.scoring.entities import score_entities
from workflow_lib.tasks.base import Scorer


class NerScorer(Scorer):
    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        return score_entities(zip((record.content for record in gold), _read(predictions), strict=True))

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        lenient = metrics["lenient"]
        return {
            "F1": lenient["f1"],
            "precision": lenient["precision"],
            "recall": lenient["recall"],
            "strict F1": metrics["strict"]["f1"],
        }

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        return dict(metrics["lenient"]["by_type"])


def _read(path: Path) -> Iterator[TaggedText]:
    with path.open("rb") as lines:
        for row in map(json.loads, lines):
            spans = {Span(span["label"], span["start"], span["end"]): span["well_formed"] for span in row["spans"]}
            yield TaggedText(row["words"], list(spans), [span for span, sound in spans.items() if not sound])
