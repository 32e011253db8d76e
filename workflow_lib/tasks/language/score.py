"""Loss, perplexity and accuracy, from the sums that `predict` wrote for each record."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workflow_lib.core.records import Record
from workflow_lib.tasks.base import Scorer, read_predictions

_LARGEST_EXPONENT = 700


class LossScorer(Scorer):
    def __init__(self, *shown: str) -> None:
        self._shown = shown or ("loss", "accuracy")
        self.lower_is_better = self._shown[0] != "accuracy"

    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        sums = Counter[str]()
        for row in read_predictions(predictions):
            sums.update({key: value for key, value in row.items() if key != "source"})
            sums["records" if row["tokens"] else "left_out"] += 1
        loss = sums["summed_loss"] / sums["tokens"]
        scores = {
            "loss": loss,
            "perplexity": math.exp(min(loss, _LARGEST_EXPONENT)),
            "accuracy": sums["correct"] / sums["tokens"],
        }
        if sums["ordered"]:
            scores["sentence_order_accuracy"] = sums["order_correct"] / sums["ordered"]
        return scores | {key: sums[key] for key in ("tokens", "records", "left_out")}

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        return {name: metrics[name] for name in self._shown}
