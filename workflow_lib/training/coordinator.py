"""Makes rank 0's decisions between steps: when all ranks save or stop, and which checkpoints are kept.

The store is the training's folder, and an attempt is one launch of its processes.
"""

import time
from typing import NamedTuple

from workflow_lib.batching.generator import Step
from workflow_lib.core.files import remove_folder
from workflow_lib.core.formatting import format_duration
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.checkpoint_timer import CheckpointTimer, SaveDuration
from workflow_lib.training.metrics_logger import MetricsLogger, RankStepReport
from workflow_lib.training.store import RunStore


class StepDecision(NamedTuple):
    """Tells every rank what to do after a step."""

    save: bool = False
    resumable: bool = True
    """Whether the checkpoint is to hold the optimizer's state."""
    final: bool = False
    """Whether training is complete, at its last step or by early stopping."""
    stop_reason: str | None = None
    """Why training stops unfinished, after a save. It is None if training goes on or is complete."""


class Coordinator:
    """Logs each step, decides when to save and stop, and prunes checkpoints. Only rank 0 has one."""

    def __init__(self, store: RunStore, attempt: Attempt, launch_spec: LaunchSpec) -> None:
        self._store = store
        self._attempt = attempt
        self._policy = policy = launch_spec.placement.checkpoint
        self._metrics_logger = MetricsLogger(store, attempt, launch_spec.resume_step)
        self._best_steps = store.best_steps()
        self._keep_best = max(policy.keep_best, 1 if store.exports_best_step else 0)
        epochs = policy.every_epochs
        self._epoch_saves = set(store.plan.epoch_ends[epochs - 1 :: epochs].tolist() if epochs else ())
        measured = SaveDuration.read(store.save_duration_path).seconds if store.save_duration_path.exists() else None
        self._timer = CheckpointTimer(policy.every_minutes, launch_spec.deadline, measured)
        self._lap_began = time.perf_counter()

    def on_step_end(self, step: Step, lr: float, grad_norm: float | None, reports: list[RankStepReport]) -> None:
        """Times and logs a step, from every rank's report. Raises if the loss or the gradient norm is not finite."""
        seconds = self._lap_seconds()
        self._timer.record_step(seconds)
        self._metrics_logger.log_step(step, lr, grad_norm, reports, seconds)

    def on_validation_end(self, step: int, data_digest: str, scores: dict[str, float]) -> None:
        """Logs a validation's scores, and ranks the validated steps again."""
        self._metrics_logger.log_validation(step, data_digest, scores)
        self._best_steps = self._store.best_steps()
        self._timer.validation_seconds = self._lap_seconds()

    def decide_save_and_stop(self, step: int, reports: list[RankStepReport]) -> StepDecision:
        """Returns whether to save and whether to stop after a step. If it is to save, this method flushes the logs."""
        policy, monitor = self._policy, self._store.monitor
        final = step == self._store.spec.steps or bool(monitor and monitor.should_stop_early(self._best_steps))
        stop_reason = None if final else self._stop_reason(reports)
        for_resume = bool(stop_reason) or self._timer.is_save_due()
        scheduled = step in self._epoch_saves or bool(policy.every_steps and step % policy.every_steps == 0)
        save = for_resume or final or scheduled or step in self._best_steps[: self._keep_best]
        if save:
            self._metrics_logger.flush()
        return StepDecision(save, for_resume or not policy.weights_only, final, stop_reason)

    def on_save_end(self, resumable: bool) -> None:
        """Records how long a resumable save took, and deletes the checkpoints that are no longer needed."""
        if resumable:
            seconds = self._lap_seconds()
            self._timer.record_save(seconds)
            SaveDuration(seconds=seconds).write(self._store.save_duration_path)
        self._prune_checkpoints()
        self._lap_seconds()

    def _stop_reason(self, reports: list[RankStepReport]) -> str | None:
        if any(report.got_sigterm for report in reports) or self._attempt.stop_request_path.exists():
            return "the job was told to end (TERM)"
        if self._timer.is_deadline_near():
            return f"the job's time limit is within {format_duration(self._timer.margin_seconds)}"
        return None

    def _prune_checkpoints(self) -> None:
        """Deletes all checkpoints but the newest, the best, and the newest resumable one."""
        store, steps = self._store, self._store.checkpoint_steps()
        keep = {*steps[-self._policy.keep_last :], *self._best_steps[: self._keep_best]}
        resume_step = next((step for step in reversed(steps) if store.read_provenance(step).resumable), 0)
        # After a crash, the later steps are trained again and may score worse.
        best_by_then = [step for step in self._best_steps if step <= resume_step][: self._keep_best]
        for step in set(steps) - keep - {resume_step, *best_by_then}:
            remove_folder(store.checkpoint_dir(step))

    def _lap_seconds(self) -> float:
        """Returns the seconds since the previous call."""
        began, self._lap_began = self._lap_began, time.perf_counter()
        return self._lap_began - began
