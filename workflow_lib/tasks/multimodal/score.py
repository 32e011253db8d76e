"""Scores replies about media, and repeats the scores with each record given another record's media.

If the scores with such shuffled media are no worse, the model does not use the media.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.records import Record
from workflow_lib.scoring.rouge import compute_text_metrics
from workflow_lib.scoring.scorecard import RecordScore
from workflow_lib.tasks.base import Scorer
from workflow_lib.tasks.predictions import SHUFFLED, read_predictions

_DISPLAY_NAMES = {"loss": "loss", "exact_match": "exact match", "rougeL": "ROUGE-L"}


class MultimodalScorer(Scorer):
    """Scores the `multimodal` task. The primary metric is the loss per token.

    `gold` is a split's records, `predictions` is a JSON Lines file with a line for each of them, and `metrics` is the
    result of `score`.
    """

    lower_is_better = True
    """A lower primary metric is better."""
    counts_tokens = True
    """The primary metric is a mean over tokens, so it cannot be compared between runs with different tokenizers."""

    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        """Returns loss, accuracy, exact match and ROUGE-L, the counts, and the scores with shuffled media.

        The counts are of target `tokens`, of scored `records`, and of records that the encoder `left_out`. Exact match
        and ROUGE-L are missing if no reply was generated.
        """
        original, shuffled = Counter[str](), Counter[str]()
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            original.update(_record_sums(record, row))
            shuffled.update(_record_sums(record, row[SHUFFLED]) if SHUFFLED in row else {})
        counts = {key: original[key] for key in ("tokens", "records", "left_out")}
        return _mean_metrics(original) | counts | ({SHUFFLED: _mean_metrics(shuffled)} if shuffled else {})

    def terms(self, gold: Iterable[Record], predictions: Path) -> Iterator[RecordScore]:
        """Yields each record's numerator and denominator of the loss: its summed loss and its count of reply tokens.

        For a plain document, every token but the first counts.
        """
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(record, row["summed_loss"], row["tokens"])

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Returns the summary metrics: loss, exact match and ROUGE-L, and the first two with shuffled media."""
        summary = {name: metrics[key] for key, name in _DISPLAY_NAMES.items() if key in metrics}
        keys = [key for key in ("loss", "exact_match") if key in metrics.get(SHUFFLED, {})]
        return summary | {f"{_DISPLAY_NAMES[key]} with shuffled media": metrics[SHUFFLED][key] for key in keys}


def _record_sums(record: Record, row: dict[str, Any]) -> dict[str, float]:
    sums = {key: row[key] for key in ("summed_loss", "tokens", "correct")}
    sums["records" if row["tokens"] else "left_out"] = 1
    if "prediction" not in row:
        return sums
    messages = getattr(record.content, "conversation", record.content).messages
    if messages[0].role == "assistant" and record.content.kind == "conversation":
        messages = messages[1:]  # an opening reply is not trained
    replies = [message.text for message in messages if message.role == "assistant" and message.weight]
    return sums | compute_text_metrics(row["prediction"], [replies[row["reply"] - 1]]) | {"answers": 1}


def _mean_metrics(sums: Counter[str]) -> dict[str, float]:
    means = {"loss": sums["summed_loss"] / sums["tokens"], "accuracy": sums["correct"] / sums["tokens"]}
    return means | {key: sums[key] / sums["answers"] for key in ("exact_match", "rougeL") if sums["answers"]}
