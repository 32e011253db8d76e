"""Scores predicted actions in the data's units, and repeats the scores with each step given another step's images.

If the scores with such shuffled images are no worse, the model does not use its cameras.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.media import RobotStep
from workflow_lib.core.records import Record
from workflow_lib.scoring.scorecard import RecordScore
from workflow_lib.tasks.base import Scorer
from workflow_lib.tasks.predictions import SHUFFLED, read_predictions
from workflow_lib.tasks.vla import ACTION


class VlaScorer(Scorer):
    """Scores the `vla` task. The primary metric is the mean absolute error (MAE)."""

    lower_is_better = True
    """A lower primary metric is better."""
    breakdown_by = "dimension"
    """The heading of the first column of the `breakdown` table, whose rows are the action's dimensions."""

    def score(self, gold: Iterable[Record[RobotStep]], predictions: Path) -> dict[str, Any]:
        """Returns the MAE and RMSE, overall and for each dimension, with the original and with shuffled images."""
        actions = ([row[ACTION], row[SHUFFLED][ACTION]] for row in read_predictions(predictions))
        errors = np.array([np.subtract(pair, step.content.action) for step, pair in zip(gold, actions, strict=True)])
        return _error_metrics(errors[:, 0]) | {"records": len(errors), SHUFFLED: _error_metrics(errors[:, 1])}

    def terms(self, gold: Iterable[Record[RobotStep]], predictions: Path) -> Iterator[RecordScore]:
        """Yields each step's MAE, with weight 1."""
        for step, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(step, float(np.abs(np.subtract(row[ACTION], step.content.action)).mean()), 1)

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Returns the summary metrics: the MAE with the original images, and with shuffled ones."""
        return {"mean absolute error": metrics["mae"], "with shuffled media": metrics[SHUFFLED]["mae"]}

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        """Returns a table with one row of errors for each dimension of the action."""
        rows = zip(metrics["by_dimension"], metrics[SHUFFLED]["by_dimension"], strict=True)
        return {
            str(dim): {"MAE": original["mae"], "RMSE": original["rmse"], "MAE with shuffled media": shuffled["mae"]}
            for dim, (original, shuffled) in enumerate(rows)
        }


def _error_metrics(errors: Array) -> dict[str, Any]:
    def summarise(values: Array) -> dict[str, float]:
        return {"mae": float(np.abs(values).mean()), "rmse": float(np.sqrt(np.square(values).mean()))}

    return {**summarise(errors), "by_dimension": list(map(summarise, errors.T))}
