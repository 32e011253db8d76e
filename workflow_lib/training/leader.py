"""What rank 0 decides between steps: when all ranks save or stop, and which checkpoints stay."""

import time
from dataclasses import dataclass

from workflow_lib.core.files import remove_folder
from workflow_lib.core.units import human_seconds
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.training.attempts import Attempt, Orders
from workflow_lib.training.journal import Journal, RankReport
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.save_clock import SaveClock, SaveTime
from workflow_lib.training.store import Store


@dataclass(frozen=True)
class Decision:
    save: bool = False
    resumable: bool = True
    final: bool = False
    stop: str | None = None
    """Why training stops unfinished."""


class Leader:
    def __init__(self, store: Store, attempt: Attempt, orders: Orders) -> None:
        self._store = store
        self._attempt = attempt
        self._policy = policy = orders.placement.checkpoint
        self._journal = Journal(store, attempt, orders.resume_step)
        self._ranking = store.ranking()
        self._keep_best = max(policy.keep_best, bool(store.monitor and store.monitor.settings.final == "best"))
        epochs = policy.every_epochs
        self._epoch_saves = set(store.plan.epoch_ends[epochs - 1 :: epochs].tolist() if epochs else ())
        measured = SaveTime.read(store.save_time).seconds if store.save_time.exists() else None
        self._clock = SaveClock(policy.every_minutes, orders.deadline, measured)
        self._lap_began = time.perf_counter()

    def stepped(self, step: int, targets: int, rate: float, grad_norm: float | None, reports: list[RankReport]) -> None:
        self._clock.stepped(seconds := self._lap())
        self._journal.step(step, targets, rate, grad_norm, reports, seconds)

    def validated(self, step: int, data: str, scores: dict[str, float]) -> None:
        self._journal.validation(step, data, scores)
        self._ranking = self._store.ranking()
        self._clock.validation_seconds = self._lap()

    def decide(self, step: int, reports: list[RankReport]) -> Decision:
        policy, monitor = self._policy, self._store.monitor
        final = step == self._store.spec.steps or bool(monitor and monitor.is_out_of_patience(self._ranking))
        stop = None if final else self._reason_to_stop(reports)
        to_resume = bool(stop) or self._clock.save_is_due()
        by_count = step in self._epoch_saves or bool(policy.every_steps and step % policy.every_steps == 0)
        save = to_resume or final or by_count or step in self._ranking[: self._keep_best]
        if save:
            self._journal.flush()
        return Decision(save, to_resume or not policy.weights_only, final, stop)

    def saved(self, resumable: bool) -> None:
        if resumable:
            self._clock.saved(seconds := self._lap())
            SaveTime(seconds=seconds).write(self._store.save_time)
        self._prune()
        self._lap()

    def _reason_to_stop(self, reports: list[RankReport]) -> str | None:
        if any(report.terminated for report in reports) or self._attempt.stop_request.exists():
            return "it was told to end (TERM)"
        if self._clock.time_is_up():
            return f"the job's time limit is within {human_seconds(self._clock.margin)}"
        return None

    def _prune(self) -> None:
        store, steps = self._store, self._store.checkpoint_steps()
        kept = {*steps[-self._policy.keep_last :], *self._ranking[: self._keep_best]}
        resumable = (step for step in reversed(steps) if Provenance.read(store.checkpoint(step) / PROVENANCE).resumable)
        resume_step = next(resumable, 0)
        # After a crash, the later steps are made again and may score worse.
        best_by_then = [step for step in self._ranking if step <= resume_step][: self._keep_best]
        for step in set(steps) - kept - {resume_step, *best_by_then}:
            remove_folder(store.checkpoint(step))

    def _lap(self) -> float:
        began, self._lap_began = self._lap_began, time.perf_counter()
        return self._lap_began - began
