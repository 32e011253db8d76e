"""Wraps the clients of Weights & Biases and MLflow, which take their server and project from their own variables."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_setting
from workflow_lib.core.nested_dicts import flatten_dict

DEFAULT_PROJECT = "shardline"
"""The project or experiment, unless `WANDB_PROJECT` or `MLFLOW_EXPERIMENT_NAME` names another."""

Point = tuple[int, Mapping[str, float]]
"""A training step, and the values of some curves at that step."""


class TrackedRun(NamedTuple):
    """Describes a run to a tracker."""

    id: str
    """Stays the same for as long as the run's name and its training do, so that a resumed training is one run."""
    name: str
    sweep: str | None
    config: dict[str, Any]


class Tracker(ABC):
    """The base class of the trackers' clients. `folder` is for the files that a client keeps."""

    destination: str
    """Names the server and project. What was sent to another destination is sent again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @abstractmethod
    def send_curves(self, run: TrackedRun, points: Sequence[Point], num_sent: int) -> None:
        """Adds points to the `num_sent` that the run has. The first call for a run creates it, with its config."""

    @abstractmethod
    def send_scores(self, run: TrackedRun, scores: Mapping[str, float], step: int) -> None:
        """Sets the final model's scores, and marks the run as finished."""

    @abstractmethod
    def close(self) -> None:
        """Ends the runs that are still open. A later process can continue them."""


class WandbTracker(Tracker):
    """Logs to Weights & Biases. With `WANDB_MODE=offline` it writes folders that `wandb sync` uploads later."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.setup().settings
        self._project, self._runs = settings.project or DEFAULT_PROJECT, dict[str, Any]()
        self.destination = f"{settings.mode} {settings.base_url} {settings.entity}/{self._project}"

    def send_curves(self, run: TrackedRun, points: Sequence[Point], num_sent: int) -> None:
        """Plots against `step`. wandb's own step numbers the points, since it must rise across offline folders."""
        opened = self._open(run)
        for number, (step, values) in enumerate(points, num_sent):
            opened.log({"step": step, **values}, step=number, commit=True)

    def send_scores(self, run: TrackedRun, scores: Mapping[str, float], step: int) -> None:
        """Puts the scores into the run's summary."""
        self._open(run).summary.update(dict(scores))
        self._runs.pop(run.id).finish()

    def close(self) -> None:
        """Finishes the open runs, which flushes them."""
        while self._runs:
            self._runs.popitem()[1].finish()

    def _open(self, run: TrackedRun) -> Any:
        import wandb

        if run.id not in self._runs:
            # This machine's hardware, code and output are not the training's.
            settings = wandb.Settings(
                silent=True, console="off", disable_git=True, save_code=False, x_disable_meta=True, x_disable_stats=True
            )
            self._folder.mkdir(parents=True, exist_ok=True)
            names: dict[str, Any] = {"id": run.id, "name": run.name, "group": run.sweep, "project": self._project}
            self._runs[run.id] = wandb.init(
                **names, config=run.config, dir=self._folder, resume="allow", reinit="create_new", settings=settings
            )
            self._runs[run.id].define_metric("*", step_metric="step")
        return self._runs[run.id]


class MlflowTracker(Tracker):
    """Logs to the MLflow server that `MLFLOW_TRACKING_URI` names."""

    ID_TAG = "shardline.id"
    """The tag by which a run is found again, since the server chooses a run's own id."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            raise ShardlineError("MLFLOW_TRACKING_URI is not set. Export it, with the address of your server.")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # by default it tries for minutes
        from mlflow import MlflowClient

        self._client, self._experiment = MlflowClient(), os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT)
        self._run_ids: dict[str, str] = {}
        self.destination = f"{uri} {self._experiment}"

    def send_curves(self, run: TrackedRun, points: Sequence[Point], num_sent: int) -> None:
        """Logs the points in batches."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for step, values in points for name, value in values.items()]
        self._client.log_batch(self._open(run), metrics=metrics)

    def send_scores(self, run: TrackedRun, scores: Mapping[str, float], step: int) -> None:
        """Logs the scores as metrics at the last step."""
        self.send_curves(run, [(step, scores)], 0)
        self._client.set_terminated(self._run_ids.pop(run.id))

    def close(self) -> None:
        """Does nothing, so that an unfinished run stays `RUNNING`, as its job may."""

    def _open(self, run: TrackedRun) -> str:
        from mlflow.entities import Param

        if run.id not in self._run_ids:
            client, known = self._client, self._client.get_experiment_by_name(self._experiment)
            experiment = known.experiment_id if known else client.create_experiment(self._experiment)
            tags = {self.ID_TAG: run.id} | ({"sweep": run.sweep} if run.sweep else {})
            found = client.search_runs([experiment], f"tags.`{self.ID_TAG}` = '{run.id}'")
            opened = found[0] if found else client.create_run(experiment, tags=tags, run_name=run.name)
            # MLflow refuses to change a parameter, and a resumed training may have another placement.
            settings = {key: value for key, value in flatten_dict(run.config).items() if key not in opened.data.params}
            params = [Param(key, format_setting(value)) for key, value in settings.items()]
            client.log_batch(opened.info.run_id, params=params)
            self._run_ids[run.id] = opened.info.run_id
        return self._run_ids[run.id]


TRACKERS: dict[str, type[Tracker]] = {"wandb": WandbTracker, "mlflow": MlflowTracker}
"""The client for each name that the config's `tracking` may list."""
