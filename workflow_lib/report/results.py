"""A finished run's files, read for showing."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from workflow_lib.core.layout import Layout
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS, Scorecard
from workflow_lib.tasks.base import TaskSettings
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.steplog import read_log
from workflow_lib.training.store import Store


class RunResults:
    def __init__(self, name: str, layout: Layout, task: TaskSettings) -> None:
        self.name = name
        self.files = layout.run(name)
        self.kind, self.scorer = task.kind, task.scorer()
        self._layout = layout

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.read(self.files.model / PROVENANCE)

    @cached_property
    def scorecard(self) -> Scorecard:
        return Scorecard.read(Store.of_run(self._layout, self.name).scorecard(self.name))

    @cached_property
    def validations(self) -> list[dict[str, Any]]:
        return list(read_log(self.files.validations))

    @cached_property
    def rank_times(self) -> list[dict[str, Any]]:
        """Of each step, from the last attempt that made it."""
        attempts = Attempt.all(Store.of_run(self._layout, self.name).attempts)
        lines = {line["step"]: line for attempt in attempts for line in read_log(attempt.rank_times)}
        return [lines[step] for step in sorted(lines)]

    @cached_property
    def steps(self) -> list[dict[str, Any]]:
        return list(read_log(self.files.steps))

    @property
    def seconds(self) -> float:
        return float(sum(step["seconds"] for step in self.steps))

    @property
    def tokens_per_second(self) -> float:
        return sum(step["tokens"] for step in self.steps) / self.seconds if self.steps else 0

    @property
    def headlines(self) -> dict[str, dict[str, float]]:
        return {split: self.scorer.headline(scores) for split, scores in self._metrics.items()}

    @property
    def breakdowns(self) -> dict[str, dict[str, dict[str, float]]]:
        return {split: self.scorer.breakdown(scores) for split, scores in self._metrics.items()}

    @property
    def intervals(self) -> dict[str, list[float] | None]:
        return {split: self.scorer.interval(scores) for split, scores in self._metrics.items()}

    @property
    def analyses(self) -> dict[str, Any]:
        return _by_split(self.files.analysis)

    @cached_property
    def _metrics(self) -> dict[str, Any]:
        """A split with leaked records is followed by its scores without them."""
        found = {}
        for split, scores in _by_split(self.files.metrics).items():
            found[split] = scores
            if "without_leaks" in scores:
                found[split + WITHOUT_LEAKS] = scores["without_leaks"]
        return found


def _by_split(path: Path) -> dict[str, Any]:
    datasets = json.loads(path.read_bytes())
    return {f"{dataset}/{split}": content for dataset, splits in datasets.items() for split, content in splits.items()}
