"""Sends a tracker what each run has logged since the last time. A run's store is the folder of its training."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.digests import digest_value, stat_signature
from workflow_lib.core.settings import VersionedModel
from workflow_lib.scoring.scorecard import Scorecard
from workflow_lib.tracking.clients import TRACKERS, Point, TrackedRun, Tracker
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

STEPS_PER_CALL = 1000
"""A long log is sent in calls of this many steps, after each of which the progress is saved."""


class SentSoFar(VersionedModel):
    """Records what one destination has received of one run."""

    last_steps: dict[str, int]
    """The last step that was sent of the `train` curves and of the `validation` curves."""
    num_points: int = 0
    """How many lines of the two logs were sent."""
    scores: str | None = None
    """The digest of the scores that were sent, or None."""


class TrackerSync:
    """Keeps one of the config's trackers up to date. `name` is the tracker's name in `tracking`."""

    def __init__(self, snapshot: ConfigSnapshot, name: str) -> None:
        self._snapshot, self._folder = snapshot, snapshot.layout.tracking_dir
        self.name = name
        self._tracker: Tracker | None = None
        self._signatures: dict[str, str] = {}

    def send_news(self) -> list[str]:
        """Returns the runs that had something new. It raises whatever the tracker's client does."""
        self._tracker = tracker = self._tracker or TRACKERS[self.name](self._folder)
        updated = []
        for run in filter(self._snapshot.has_current_plan, self._snapshot.config.runs):
            store = RunStore.for_run(self._snapshot.layout, run)
            signature = stat_signature([store.step_log_path, store.validation_log_path, store.scores_path(run)]).digest
            if self._signatures.get(run) != signature and self._send_run(tracker, run, store):
                updated.append(run)
            self._signatures[run] = signature
        return updated

    def close(self) -> None:
        """Lets the client finish."""
        if self._tracker:
            self._tracker.close()

    def _send_run(self, tracker: Tracker, name: str, store: RunStore) -> bool:
        run = self._describe(name, store)
        path = self._folder / f"{self.name}-{digest_value(tracker.destination)[:8]}" / f"{run.id}.json"
        sent = before = SentSoFar.read(path) if path.exists() else SentSoFar(last_steps={"train": 0, "validation": -1})
        for group, log in {"train": store.step_log_path, "validation": store.validation_log_path}.items():
            # Steps that a resumed training repeats have been sent, and are the same to rounding.
            points = _iter_points(log, group, after=sent.last_steps[group])
            while batch := list(islice(points, STEPS_PER_CALL)):
                tracker.send_curves(run, batch, sent.num_points)
                last_steps, num_points = sent.last_steps | {group: batch[-1][0]}, sent.num_points + len(batch)
                sent = SentSoFar(last_steps=last_steps, num_points=num_points, scores=sent.scores)
                sent.write(path)
        with suppress(FileNotFoundError):
            splits = Scorecard.read(store.scores_path(name)).splits.items()
            scores = {_name(split, key): value for split, each in splits for key, value in each.headline.items()}
            if digest_value(scores) != sent.scores:
                tracker.send_scores(run, scores, sent.last_steps["train"])
                sent = sent.model_copy(update={"scores": digest_value(scores)})
                sent.write(path)
        return sent != before

    def _describe(self, run: str, store: RunStore) -> TrackedRun:
        config = self._snapshot.config
        settings = config.dump_resolved(run)["runs"][run] | {"identity": store.identity}
        return TrackedRun(f"{store.identity}-{digest_value(run)[:6]}", run, config.sweep_of(run), settings)


def _iter_points(log: Path, group: str, after: int) -> Iterator[Point]:
    for line in read_step_log(log):
        if (step := line.pop("step")) > after:
            yield step, {_name(group, key): value for key, value in line.items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _name(group: str, metric: str) -> str:
    """Returns a name such as `train/loss` or `news/test/F1`, without the characters that MLflow refuses."""
    return re.sub(r"[^\w./ -]", "_", f"{group}/{metric}")
