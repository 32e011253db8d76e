"""What rank 0 does between steps: keeps the records, and decides when all ranks save or stop."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import sync
from workflow_lib.core.settings import Stored
from workflow_lib.core.units import human_seconds
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt, Orders
from workflow_lib.training.steplog import StepLog, batch_digest
from workflow_lib.training.store import Store
from workflow_lib.training.stragglers import StragglerWatch

EXIT_SECONDS = 15
"""For the processes to end, and for clocks that differ."""
NAMED_SAMPLES = 16


@dataclass(frozen=True)
class RankReport:
    keys: list[str]
    tokens: int
    loss: float
    seconds: dict[str, float]
    terminated: bool


@dataclass(frozen=True)
class Decision:
    save: bool = False
    stop: str | None = None
    """Why training stops unfinished."""


class SaveTime(Stored):
    seconds: float


class SaveClock:
    """Knows when a timed save is due, and when the job has just enough time left for a last one."""

    def __init__(
        self,
        every_minutes: float | None,
        deadline: float | None,
        save_seconds: float | None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._interval = 60 * every_minutes if every_minutes else math.inf
        self._deadline = deadline
        self._clock = clock
        self._last_save = clock()
        self._step_seconds: deque[float] = deque([0.0], maxlen=20)
        self.save_seconds = save_seconds

    @property
    def margin(self) -> float:
        return 2 * ((self.save_seconds or 0) + max(self._step_seconds)) + EXIT_SECONDS

    def stepped(self, seconds: float) -> None:
        self._step_seconds.append(seconds)

    def saved(self, seconds: float) -> None:
        self._last_save = self._clock()
        self.save_seconds = seconds

    def save_is_due(self) -> bool:
        """Under a time limit the first save comes at once, since the margin needs its measure."""
        unmeasured = self._deadline is not None and self.save_seconds is None
        return unmeasured or self._clock() - self._last_save >= self._interval

    def time_is_up(self) -> bool:
        return self._deadline is not None and self._clock() + self.margin >= self._deadline


class Leader:
    def __init__(self, store: Store, attempt: Attempt, orders: Orders) -> None:
        self._store = store
        self._attempt = attempt
        self._policy = orders.placement.checkpoint
        self._steps = StepLog(store.steps, orders.resume_step)
        self._rank_times = StepLog(attempt.rank_times, 0)
        self._stragglers = StragglerWatch()
        measured = SaveTime.read(store.save_time).seconds if store.save_time.exists() else None
        self._clock = SaveClock(self._policy.every_minutes, orders.deadline, measured)
        self._step_began = time.perf_counter()

    def record(self, step: int, targets: int, rate: float, grad_norm: float, reports: list[RankReport]) -> None:
        now = time.perf_counter()
        seconds, self._step_began = now - self._step_began, now
        keys = [key for report in reports for key in report.keys]
        loss = sum(report.loss for report in reports) / targets
        if not math.isfinite(loss) or not math.isfinite(grad_norm):
            raise ShardlineError(self._diverged(step, loss, grad_norm))
        tokens = sum(report.tokens for report in reports)
        self._steps.append(
            {
                "step": step,
                "loss": loss,
                "learning_rate": rate,
                "grad_norm": grad_norm,
                "samples": len(keys),
                "tokens": tokens,
                "consumed_samples": int(self._store.plan.step_bounds[step]),
                "seconds": round(seconds, 6),
                "batch_digest": batch_digest(keys),
            }
        )
        self._record_ranks(step, reports, seconds)
        self._clock.stepped(seconds)
        events.send("step", step=step, loss=loss, tokens=tokens, seconds=seconds)

    def decide(self, step: int, reports: list[RankReport]) -> Decision:
        stop = None
        if step == self._store.spec.steps:
            return Decision(save=True)
        if any(report.terminated for report in reports) or self._attempt.stop_request.exists():
            stop = "it was told to end (TERM)"
        elif self._clock.time_is_up():
            stop = f"the job's time limit is within {human_seconds(self._clock.margin)}"
        every = self._policy.every_steps
        return Decision(bool(stop) or bool(every and step % every == 0) or self._clock.save_is_due(), stop)

    def before_save(self) -> None:
        sync(self._store.steps)

    def after_save(self, seconds: float) -> None:
        self._store.prune(self._policy.keep_last)
        self._clock.saved(seconds)
        SaveTime(seconds=seconds).write(self._store.save_time)
        self._step_began = time.perf_counter()

    def _record_ranks(self, step: int, reports: list[RankReport], seconds: float) -> None:
        def spent(*phases: str) -> list[float]:
            return [round(sum(report.seconds.get(phase, 0) for phase in phases), 6) for report in reports]

        data, forward, tokens = spent("data"), spent("forward"), [report.tokens for report in reports]
        whole = spent("data", "forward", "backward", "update")
        self._rank_times.append(
            {"step": step, "seconds": whole, "data_wait": data, "forward": forward, "tokens": tokens}
        )
        self._stragglers.observe(data, forward, tokens, seconds)

    def _diverged(self, step: int, loss: float, grad_norm: float) -> str:
        read, samples = self._store.sample_reader(), self._store.plan.samples(step).tolist()
        sources = [read(sample).source for sample in samples[:NAMED_SAMPLES]]
        more = f" and {len(samples) - len(sources)} more" if len(samples) > len(sources) else ""
        return (
            f"The loss is {loss:.4g} and the gradient norm {grad_norm:.4g}, so training stops; nothing of this step "
            f"was saved. Its samples are {', '.join(sources)}{more}. "
            f"See them with `shardline peek RUN --step {step}`, or lower training.learning_rate."
        )
