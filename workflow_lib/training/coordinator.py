"""Makes rank 0's decisions between steps: when all ranks save or stop, and which checkpoints are kept.

The store is the training's folder, and an attempt is one launch of its processes.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from workflow_lib.core.files import remove_folder
from workflow_lib.core.formatting import format_duration
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.checkpoint_timer import CheckpointTimer, SaveDuration
from workflow_lib.training.metrics_logger import MetricsLogger
from workflow_lib.training.step_reports import StepReport
from workflow_lib.training.store import RunStore

STOP_POLL_SECONDS = 0.25
"""How often a thread looks for the file that asks for a stop."""


class StepSchedule:
    """Knows the steps after which the ranks are certain to pause, so that each rank can tell without being told.

    In a pause, the ranks wait for their devices, perhaps validate, and learn from rank 0 whether to save or to stop.
    """

    def __init__(self, store: RunStore, launch_spec: LaunchSpec) -> None:
        self._monitor, self._epoch_ends = store.monitor, store.plan.epoch_ends.tolist()
        self._first, self._last = launch_spec.resume_step + 1, store.spec.steps
        self._policy = policy = launch_spec.placement.checkpoint
        self._epoch_saves = set(self._epoch_ends[epochs - 1 :: epochs] if (epochs := policy.every_epochs) else ())

    def validates_after(self, step: int) -> bool:
        """Returns whether the validation rule names this step."""
        return bool(self._monitor and self._monitor.should_validate(step, self._last, self._epoch_ends))

    def saves_after(self, step: int) -> bool:
        """Returns whether `every_steps` or `every_epochs` names this step."""
        return step in self._epoch_saves or bool(self._policy.every_steps and step % self._policy.every_steps == 0)

    def pauses_after(self, step: int) -> bool:
        """Returns whether the ranks pause. They do after an attempt's first step, so that its result shows at once."""
        return step in (self._first, self._last) or self.validates_after(step) or self.saves_after(step)


class StepDecision(NamedTuple):
    """Tells every rank what to do after a step."""

    save: bool = False
    resumable: bool = True
    """Whether the checkpoint is to hold the optimizer's state."""
    final: bool = False
    """Whether training is complete, at its last step or by early stopping."""
    stop_reason: str | None = None
    """Why training stops unfinished, after a save. It is None if training goes on or is complete."""

    @property
    def is_last(self) -> bool:
        """Returns whether this attempt trains no further step."""
        return self.final or self.stop_reason is not None


class Coordinator:
    """Logs each step, decides when to save and stop, and prunes checkpoints. Only rank 0 has one."""

    def __init__(self, store: RunStore, attempt: Attempt, launch_spec: LaunchSpec, peak_flops: float) -> None:
        """`peak_flops` is the rate of all ranks' devices together."""
        self._store = store
        self._attempt = attempt
        self._policy = policy = launch_spec.placement.checkpoint
        self._metrics_logger = MetricsLogger(store, attempt, launch_spec.resume_step, peak_flops)
        self._best_steps = store.best_steps()
        self._keep_best = max(policy.keep_best, 1 if store.exports_best_step else 0)
        self._schedule = StepSchedule(store, launch_spec)
        measured = SaveDuration.read(store.save_duration_path).seconds if store.save_duration_path.exists() else None
        self._timer = CheckpointTimer(policy.every_minutes, launch_spec.deadline, measured)
        self._closed, self._stop_requested = threading.Event(), threading.Event()
        threading.Thread(target=self._watch_stop_file, name="stop-file", daemon=True).start()

    @property
    def wants_pause(self) -> bool:
        """Returns whether a stop was asked for, or the clock calls for a save or a stop. It touches no file."""
        return self._stop_requested.is_set() or self._timer.is_save_due() or self._timer.is_deadline_near()

    def on_step_end(self, report: StepReport) -> None:
        """Times and logs a step. Raises if the loss or the gradient norm is not finite."""
        self._timer.record_step(report.seconds)
        self._metrics_logger.log_step(report)

    def on_validation_end(self, step: int, data_digest: str, scores: dict[str, float], seconds: float) -> None:
        """Logs a validation's scores, and ranks the validated steps again."""
        self._metrics_logger.log_validation(step, data_digest, scores)
        self._best_steps = self._store.best_steps()
        self._timer.validation_seconds = seconds

    def decide_save_and_stop(self, step: int, got_sigterm: bool) -> StepDecision:
        """Returns whether to save and whether to stop after a step. If it is to save, this method flushes the logs."""
        policy, monitor = self._policy, self._store.monitor
        final = step == self._store.spec.steps or bool(monitor and monitor.should_stop_early(self._best_steps))
        stop_reason = None if final else self._stop_reason(got_sigterm)
        for_resume = bool(stop_reason) or self._timer.is_save_due()
        save = for_resume or final or self._schedule.saves_after(step) or step in self._best_steps[: self._keep_best]
        if save:
            self._metrics_logger.flush()
        return StepDecision(save, for_resume or not policy.weights_only, final, stop_reason)

    def on_save_start(self, resumable: bool) -> Callable[[], None]:
        """Returns the function to call when the checkpoint is committed, perhaps in a thread and steps later."""
        if resumable:
            self._timer.start_save()
        return partial(self._on_commit, resumable, time.perf_counter(), self._best_steps)

    def close(self) -> None:
        """Ends the threads, once all steps are logged."""
        self._closed.set()
        self._metrics_logger.close()

    def _on_commit(self, resumable: bool, began: float, best_steps: list[int]) -> None:
        """Records how long a resumable save took, and deletes the checkpoints that are no longer needed."""
        if resumable:
            self._timer.save_seconds = seconds = time.perf_counter() - began
            SaveDuration(seconds=seconds).write(self._store.save_duration_path)
        self._prune_checkpoints(best_steps)

    def _watch_stop_file(self) -> None:
        while not self._closed.wait(STOP_POLL_SECONDS):
            if self._attempt.stop_request_path.exists():
                self._stop_requested.set()

    def _stop_reason(self, got_sigterm: bool) -> str | None:
        if got_sigterm or self._attempt.stop_request_path.exists():
            return "the job was told to end (TERM)"
        if self._timer.is_deadline_near():
            return f"the job's time limit is within {format_duration(self._timer.margin_seconds)}"
        return None

    def _prune_checkpoints(self, best_steps: list[int]) -> None:
        """Deletes all checkpoints but the newest, the best, and the newest resumable one."""
        store, steps = self._store, self._store.checkpoint_steps()
        keep = {*steps[-self._policy.keep_last :], *best_steps[: self._keep_best]}
        resume_step = next((step for step in reversed(steps) if store.read_provenance(step).resumable), 0)
        # After a crash, the later steps are trained again and may score worse.
        best_by_then = [step for step in best_steps if step <= resume_step][: self._keep_best]
        for step in set(steps) - keep - {resume_step, *best_by_then}:
            remove_folder(store.checkpoint_dir(step))
