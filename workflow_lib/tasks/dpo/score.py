"""Scores the preference loss, and how often the chosen reply has a higher reward than the rejected one."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from workflow_lib.core.records import Record
from workflow_lib.scoring.scorecard import RecordScore
from workflow_lib.tasks.base import Scorer
from workflow_lib.tasks.predictions import read_predictions

_LOSS_NAMES = {"sigmoid": "loss", "ipo": "IPO loss", "simpo": "SimPO loss", "orpo": "ORPO loss"}
"""Reports rank and test only scores of the same name, so each loss has its own. Stored scores call DPO's `loss`."""


class DpoScorer(Scorer):
    """Scores preference pairs. The primary metric is the mean of the run's `task.loss`, which `loss` names."""

    lower_is_better = True
    """A lower primary metric is better."""

    def __init__(self, loss: str) -> None:
        self._loss_name = _LOSS_NAMES[loss]

    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        """Returns the mean loss, reward accuracy and reward margin, and the counts of scored and dropped pairs.

        The margin is the chosen reward minus the rejected one. `records` counts the scored pairs, and `left_out` those
        that the encoder dropped.
        """
        rows = list(read_predictions(predictions))
        scored = [row for row in rows if "loss" in row]
        return {
            "loss": fmean(row["loss"] for row in scored),
            "reward_accuracy": fmean(row["correct"] for row in scored),
            "reward_margin": fmean(row["chosen_reward"] - row["rejected_reward"] for row in scored),
            "records": len(scored),
            "left_out": len(rows) - len(scored),
        }

    def terms(self, gold: Iterable[Record], predictions: Path) -> Iterator[RecordScore]:
        """Yields each pair's loss with weight 1, or with weight 0 if the encoder dropped the pair."""
        for record, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(record, row.get("loss", 0), "loss" in row)

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Returns the summary metrics: the loss, the reward accuracy and the reward margin."""
        rewards = {name.replace("_", " "): metrics[name] for name in ("reward_accuracy", "reward_margin")}
        return {self._loss_name: metrics["loss"], **rewards}
