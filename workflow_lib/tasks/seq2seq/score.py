"""ROUGE and exact match, against the whole targets of the gold records."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.content import Example
from workflow_lib.core.records import Record
from workflow_lib.scoring.rouge import compute_text_metrics
from workflow_lib.scoring.scorecard import RecordScore
from workflow_lib.tasks.base import Scorer
from workflow_lib.tasks.predictions import read_predictions

_DISPLAY_NAMES = {
    "rougeL": "ROUGE-L",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "exact_match": "exact match",
    "loss": "loss",
}


class Seq2SeqScorer(Scorer):
    def score(self, gold: Iterable[Record[Example]], predictions: Path) -> dict[str, Any]:
        scores, sums = Counter[str](), Counter[str]()
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            scores.update(compute_text_metrics(row["prediction"], record.content.targets))
            sums.update(records=1, loss=row["summed_loss"], tokens=row["tokens"])
        means = {name: total / sums["records"] for name, total in scores.items()}
        return means | {"loss": sums["loss"] / sums["tokens"], "records": sums["records"]}

    def terms(self, gold: Iterable[Record[Example]], predictions: Path) -> Iterator[RecordScore]:
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(record, compute_text_metrics(row["prediction"], record.content.targets)["rougeL"], 1)

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        return {name: metrics[key] for key, name in _DISPLAY_NAMES.items()}
