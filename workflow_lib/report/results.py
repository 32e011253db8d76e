"""Reads a finished run's files, for its report, the leaderboards and the summary in the terminal.

The store is the folder of the run's training, and an attempt is one launch of that training.
"""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from workflow_lib.batching.lengths import LengthAnalysis
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.scoring.calibration import Calibration
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS_SUFFIX, Scorecard
from workflow_lib.tasks.base import TaskSettings
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore


class Scores:
    """Gives access to the stored scores of a run or a baseline. `scorer` only picks values out of the metrics."""

    def __init__(self, name: str, task: TaskSettings, metrics_path: Path, scorecard_path: Callable[[], Path]) -> None:
        self.name, self.task_kind, self.scorer = name, task.kind, task.scorer()
        self._metrics_path, self._scorecard_path = metrics_path, scorecard_path

    @cached_property
    def scorecard(self) -> Scorecard:
        """The stored summary metrics of each held-out split, their warnings, and the sums that paired tests need."""
        return Scorecard.read(self._scorecard_path())

    @property
    def headline_metrics(self) -> dict[str, dict[str, float]]:
        """Maps each `dataset/split` to its summary metrics, the primary metric first."""
        return {split: self.scorer.headline(scores) for split, scores in self._metrics.items()}

    @property
    def breakdowns(self) -> dict[str, dict[str, dict[str, float]]]:
        """Maps each `dataset/split` to its metrics by entity type, class label or the like."""
        return {split: self.scorer.breakdown(scores) for split, scores in self._metrics.items()}

    @property
    def confidence_intervals(self) -> dict[str, list[float] | None]:
        """Maps each `dataset/split` to the two ends of its primary metric's 95% interval, or None if it has none."""
        return {split: self.scorer.interval(scores) for split, scores in self._metrics.items()}

    @property
    def fold_scores(self) -> dict[str, dict[str, Any]]:
        """Maps each cross-validated `dataset/out_of_fold` to its folds' `runs`, and their metrics' `mean` and `sd`."""
        return {split: scores["folds"] for split, scores in self._metrics.items() if "folds" in scores}

    @cached_property
    def _metrics(self) -> dict[str, Any]:
        """The entries of metrics.json. A split with leaked records is followed by its scores without the leaks."""
        metrics = {}
        for split, scores in _load_by_split(self._metrics_path).items():
            metrics[split] = scores
            if "without_leaks" in scores:
                metrics[split + WITHOUT_LEAKS_SUFFIX] = scores["without_leaks"]
        return metrics


class RunResults(Scores):
    """Gives access to one scored run's results. Each file is read when it is first needed.

    `name` is the run's name in the config, and `paths` locates the files in the run's folder.
    """

    def __init__(self, name: str, layout: ResultsLayout, task: TaskSettings) -> None:
        self.paths, self._layout, self.has_confidences = layout.run(name), layout, task.has_confidences
        super().__init__(name, task, self.paths.metrics, lambda: RunStore.for_run(layout, name).scores_path(name))

    @cached_property
    def provenance(self) -> Provenance:
        """The record of how the run's final model was made: its config, its data and the trainings before it."""
        return Provenance.read(self.paths.model / PROVENANCE_FILE)

    @cached_property
    def calibration(self) -> Calibration | None:
        """The calibration of the model's confidences, or None if it has none."""
        return Calibration.read(self.paths.calibration) if self.paths.calibration.exists() else None

    @cached_property
    def num_samples_seen(self) -> int:
        """The number of distinct samples that the run trained on."""
        lengths = LengthAnalysis.read(self.paths.lengths)
        total = sum(split.samples for split in lengths.splits if split.split == TRAIN_SPLIT)
        return total - sum(exposure.unseen for exposure in lengths.replay.values())

    @cached_property
    def validation_log(self) -> list[dict[str, Any]]:
        """The lines of validation.jsonl, one for each validation during training.

        A line has the `step`, the digest of the validation `data`, the number of `samples`, and each metric by name.
        """
        return list(read_step_log(self.paths.validation_log))

    @cached_property
    def rank_times(self) -> list[dict[str, Any]]:
        """A line for each step, from the last attempt that ran the step.

        Besides `step`, a line has lists by rank: the busy `seconds`, those of `data_wait` and `forward`, and `tokens`.
        """
        attempts = Attempt.list_all(RunStore.for_run(self._layout, self.name).attempts_dir)
        lines = {line["step"]: line for attempt in attempts for line in read_step_log(attempt.rank_times_path)}
        return [lines[step] for step in sorted(lines)]

    @cached_property
    def step_log(self) -> list[dict[str, Any]]:
        """The lines of steps.jsonl, one for each optimizer step.

        Among a line's keys are `step`, the mean `loss`, `learning_rate`, `seconds`, and the `tokens` of all ranks.
        """
        return list(read_step_log(self.paths.step_log))

    @property
    def train_seconds(self) -> float:
        """The wall-clock time of the training steps together, without validations, saves and lost steps."""
        return float(sum(step["seconds"] for step in self.step_log))

    @property
    def tokens_per_second(self) -> float:
        """The tokens that all ranks together trained on in a second, without padding, or 0 if no step was trained."""
        return sum(step["tokens"] for step in self.step_log) / self.train_seconds if self.step_log else 0

    @property
    def error_analyses(self) -> dict[str, Any]:
        """Maps each `dataset/split` to its entry in analysis.json, such as its typical mistakes or worst records."""
        return _load_by_split(self.paths.analysis)


def _load_by_split(path: Path) -> dict[str, Any]:
    datasets = json.loads(path.read_bytes())
    return {f"{dataset}/{split}": content for dataset, splits in datasets.items() for split, content in splits.items()}
