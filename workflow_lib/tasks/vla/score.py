"""The error of each dimension of the action, in its own units; and the same with another step's images."""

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
    lower_is_better = True
    breakdown_by = "dimension"

    def score(self, gold: Iterable[Record[RobotStep]], predictions: Path) -> dict[str, Any]:
        pairs = zip(gold, read_predictions(predictions), strict=True)
        errors = np.array(
            [np.subtract([row[ACTION], row[SHUFFLED][ACTION]], step.content.action) for step, row in pairs]
        )
        return _error_metrics(errors[:, 0]) | {"records": len(errors), SHUFFLED: _error_metrics(errors[:, 1])}

    def terms(self, gold: Iterable[Record[RobotStep]], predictions: Path) -> Iterator[RecordScore]:
        for step, row in zip(gold, read_predictions(predictions), strict=True):
            yield RecordScore(step, float(np.abs(np.subtract(row[ACTION], step.content.action)).mean()), 1)

    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        return {"mean absolute error": metrics["mae"], "with shuffled media": metrics[SHUFFLED]["mae"]}

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        rows = zip(metrics["by_dimension"], metrics[SHUFFLED]["by_dimension"], strict=True)
        return {
            str(number): {"MAE": own["mae"], "RMSE": own["rmse"], "MAE with shuffled media": control["mae"]}
            for number, (own, control) in enumerate(rows)
        }


def _error_metrics(errors: Array) -> dict[str, Any]:
    def of(values: Array) -> dict[str, float]:
        return {"mae": float(np.abs(values).mean()), "rmse": float(np.sqrt(np.square(values).mean()))}

    return {**of(errors), "by_dimension": list(map(of, errors.T))}
