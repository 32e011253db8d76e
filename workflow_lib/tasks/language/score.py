"""Scores loss, perplexity and token accuracy, from the sums that the `predict` stage wrote for each record.

A prediction has its `summed_loss`, its number of target `tokens`, and how many were `correct`. With sentence-order
prediction, `ordered` counts its samples that had an order to predict, and `order_correct` those that were right.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.records import Record
from workflow_lib.scoring.scorecard import RecordScore
from workflow_lib.tasks.base import Scorer
from workflow_lib.tasks.predictions import EXAMPLE_KEY, read_predictions

_MAX_EXPONENT = 700
"""A larger loss would overflow `math.exp`."""


class LossScorer(Scorer):
    """Scores a language model per token. `headline_metrics` names the summary metrics, the primary one first.

    `gold` is a split's records, `predictions` is a JSON Lines file with a line for each of them, and `metrics` is the
    result of `score`.
    """

    counts_tokens = True
    """The primary metric is a mean over tokens, so it cannot be compared between runs with different tokenizers."""

    def __init__(self, *headline_metrics: str) -> None:
        self._headline_metrics = headline_metrics or ("loss", "accuracy")
        self.lower_is_better = self._headline_metrics[0] != "accuracy"
        """Whether a lower primary metric is better, as it is for the loss and the perplexity."""
        self.exponential = self._headline_metrics[0] == "perplexity"
        """Whether the primary metric is the exponential of the ratio of the summed `terms`, as perplexity is."""

    def terms(self, gold: Iterable[Record], predictions: Path) -> Iterator[RecordScore]:
        """Yields each record's numerator and denominator of the primary metric, which is the ratio of their sums.

        The numerator is the summed loss, or the count of correct tokens if accuracy is primary. The denominator is the
        count of target tokens.
        """
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(record, row.get("summed_loss" if self.lower_is_better else "correct", 0), row["tokens"])

    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        """Returns the `loss` per target token, the `perplexity` and `accuracy`, and any `sentence_order_accuracy`.

        `tokens` counts the target tokens, `records` the records that had some, and `left_out` those that had none.
        """
        sums = Counter[str]()
        for row in read_predictions(predictions):
            sums.update({key: value for key, value in row.items() if key not in ("source", EXAMPLE_KEY)})
            sums["records" if row["tokens"] else "left_out"] += 1
        loss, accuracy = sums["summed_loss"] / sums["tokens"], sums["correct"] / sums["tokens"]
        scores = {"loss": loss, "perplexity": math.exp(min(loss, _MAX_EXPONENT)), "accuracy": accuracy}
        if sums["ordered"]:
            scores["sentence_order_accuracy"] = sums["order_correct"] / sums["ordered"]
        return scores | {key: sums[key] for key in ("tokens", "records", "left_out")}

    def analyse(self, gold: Iterable[Record], predictions: Path, trained_on: Iterable[Record]) -> dict[str, Any]:
        """Returns the replies that were generated, if any, under `replies`."""
        rows = (row for row in read_predictions(predictions) if EXAMPLE_KEY in row)
        return (
            {"replies": replies} if (replies := [{"source": row["source"], **row[EXAMPLE_KEY]} for row in rows]) else {}
        )

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Returns the summary metrics that the constructor named: by default, the loss and the accuracy."""
        return {name: metrics[name] for name in self._headline_metrics}
