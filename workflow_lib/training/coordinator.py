"""What rank 0 decides between steps: when all ranks save or stop, and which checkpoints stay."""

import time
from dataclasses import dataclass

from workflow_lib.core.files import remove_folder
from workflow_lib.core.formatting import format_duration
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.checkpoint_timer import CheckpointTimer, SaveDuration
from workflow_lib.training.metrics_logger import MetricsLogger, RankStepReport
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import RunStore


@dataclass(frozen=True)
class StepDecision:
    save: bool = False
    resumable: bool = True
    final: bool = False
    stop_reason: str | None = None
    """Why training stops unfinished."""


class Coordinator:
    def __init__(self, store: RunStore, attempt: Attempt, launch_spec: LaunchSpec) -> None:
        self._store = store
        self._attempt = attempt
        self._policy = policy = launch_spec.placement.checkpoint
        self._metrics_logger = MetricsLogger(store, attempt, launch_spec.resume_step)
        self._best_steps = store.best_steps()
        self._keep_best = max(policy.keep_best, bool(store.monitor and store.monitor.settings.final == "best"))
        epochs = policy.every_epochs
        self._epoch_saves = set(store.plan.epoch_ends[epochs - 1 :: epochs].tolist() if epochs else ())
        measured = SaveDuration.read(store.save_duration_path).seconds if store.save_duration_path.exists() else None
        self._timer = CheckpointTimer(policy.every_minutes, launch_spec.deadline, measured)
        self._lap_began = time.perf_counter()

    def on_step_end(
        self, step: int, num_targets: int, lr: float, grad_norm: float | None, reports: list[RankStepReport]
    ) -> None:
        self._timer.record_step(seconds := self._lap_seconds())
        self._metrics_logger.log_step(step, num_targets, lr, grad_norm, reports, seconds)

    def on_validation_end(self, step: int, data_digest: str, scores: dict[str, float]) -> None:
        self._metrics_logger.log_validation(step, data_digest, scores)
        self._best_steps = self._store.best_steps()
        self._timer.validation_seconds = self._lap_seconds()

    def decide_save_and_stop(self, step: int, reports: list[RankStepReport]) -> StepDecision:
        policy, monitor = self._policy, self._store.monitor
        final = step == self._store.spec.steps or bool(monitor and monitor.should_stop_early(self._best_steps))
        stop = None if final else self._stop_reason(reports)
        to_resume = bool(stop) or self._timer.is_save_due()
        by_count = step in self._epoch_saves or bool(policy.every_steps and step % policy.every_steps == 0)
        save = to_resume or final or by_count or step in self._best_steps[: self._keep_best]
        if save:
            self._metrics_logger.flush()
        return StepDecision(save, to_resume or not policy.weights_only, final, stop)

    def on_save_end(self, resumable: bool) -> None:
        if resumable:
            self._timer.record_save(seconds := self._lap_seconds())
            SaveDuration(seconds=seconds).write(self._store.save_duration_path)
        self._prune_checkpoints()
        self._lap_seconds()

    def _stop_reason(self, reports: list[RankStepReport]) -> str | None:
        if any(report.got_sigterm for report in reports) or self._attempt.stop_request_path.exists():
            return "it was told to end (TERM)"
        if self._timer.is_deadline_near():
            return f"the job's time limit is within {format_duration(self._timer.margin_seconds)}"
        return None

    def _prune_checkpoints(self) -> None:
        store, steps = self._store, self._store.checkpoint_steps()
        kept = {*steps[-self._policy.keep_last :], *self._best_steps[: self._keep_best]}
        resumable = (
            step for step in reversed(steps) if Provenance.read(store.checkpoint_dir(step) / PROVENANCE_FILE).resumable
        )
        resume_step = next(resumable, 0)
        # After a crash, the later steps are made again and may score worse.
        best_by_then = [step for step in self._best_steps if step <= resume_step][: self._keep_best]
        for step in set(steps) - kept - {resume_step, *best_by_then}:
            remove_folder(store.checkpoint_dir(step))

    def _lap_seconds(self) -> float:
        began, self._lap_began = self._lap_began, time.perf_counter()
        return self._lap_began - began
