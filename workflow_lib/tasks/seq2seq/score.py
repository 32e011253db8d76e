"""Scores generated text with ROUGE and exact match, against the records' untruncated targets."""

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


class Seq2SeqScorer(Scorer):
    """Scores the `seq2seq` task. The primary metric is the mean ROUGE-L."""

    def score(self, gold: Iterable[Record[Example]], predictions: Path) -> dict[str, Any]:
        """Returns ROUGE and exact match as means over the records, the loss per token, and the number of records."""
        scores, sums = Counter[str](), Counter[str]()
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            scores.update(compute_text_metrics(row["prediction"], record.content.targets))
            sums.update(records=1, loss=row["summed_loss"], tokens=row["tokens"])
        means = {name: total / sums["records"] for name, total in scores.items()}
        return means | {"loss": sums["loss"] / sums["tokens"], "records": sums["records"]}

    def terms(self, gold: Iterable[Record[Example]], predictions: Path) -> Iterator[RecordScore]:
        """Yields each record's ROUGE-L, with weight 1."""
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(record, compute_text_metrics(row["prediction"], record.content.targets)["rougeL"], 1)

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Returns the summary metrics: ROUGE-L, ROUGE-1, ROUGE-2, exact match and the loss."""
        rouge = {f"ROUGE-{variant}": metrics[f"rouge{variant}"] for variant in ("L", "1", "2")}
        return rouge | {"exact match": metrics["exact_match"], "loss": metrics["loss"]}
