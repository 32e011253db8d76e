"""Loss, perplexity and accuracy, from the sums that `predict` wrote for each record."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.records import Record
from workflow_lib.scoring.scorecard import RecordScore
from workflow_lib.tasks.base import Scorer
from workflow_lib.tasks.predictions import read_predictions

_MAX_EXPONENT = 700


class LossScorer(Scorer):
    counts_tokens = True

    def __init__(self, *headline_metrics: str) -> None:
        self._headline_metrics = headline_metrics or ("loss", "accuracy")
        self.lower_is_better = self._headline_metrics[0] != "accuracy"
        self.exponential = self._headline_metrics[0] == "perplexity"

    def terms(self, gold: Iterable[Record], predictions: Path) -> Iterator[RecordScore]:
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(record, row.get("summed_loss" if self.lower_is_better else "correct", 0), row["tokens"])

    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        sums = Counter[str]()
        for row in read_predictions(predictions):
            sums.update({key: value for key, value in row.items() if key != "source"})
            sums["records" if row["tokens"] else "left_out"] += 1
        loss = sums["summed_loss"] / sums["tokens"]
        scores = {
            "loss": loss,
            "perplexity": math.exp(min(loss, _MAX_EXPONENT)),
            "accuracy": sums["correct"] / sums["tokens"],
        }
        if sums["ordered"]:
            scores["sentence_order_accuracy"] = sums["order_correct"] / sums["ordered"]
        return scores | {key: sums[key] for key in ("tokens", "records", "left_out")}

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        return {name: metrics[name] for name in self._headline_metrics}
