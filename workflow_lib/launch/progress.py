"""Shows training's progress: a bar in a terminal, and a plain line now and then in logs."""

import logging
import time
from collections import deque
from types import TracebackType
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from workflow_lib.core.console import FILE_ONLY, console
from workflow_lib.core.units import human_seconds

LINE_EVERY_SECONDS = 30
RECENT_STEPS = 50

log = logging.getLogger(__name__)


class TrainingProgress:
    def __init__(self, name: str, done: int, steps: int) -> None:
        self._steps = steps
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=RECENT_STEPS)
        self._last_line = -float("inf")
        columns = (
            TextColumn(name, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
        )
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2)
        self._task = self._bar.add_task("starting", total=steps, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if console.is_terminal:
            self._bar.stop()

    def advance(self, step: int, loss: float, tokens: int, seconds: float) -> None:
        self._recent.append((loss, tokens, seconds))
        mean_loss, mean_tokens, pace = (sum(column) / len(self._recent) for column in zip(*self._recent, strict=True))
        left = human_seconds((self._steps - step) * pace)
        status = f"loss {mean_loss:.4f}  {mean_tokens / pace:,.0f} tokens/s  ETA {left}"
        self._bar.update(self._task, completed=step, description=status)
        if time.monotonic() - self._last_line >= LINE_EVERY_SECONDS or step == self._steps:
            self._last_line = time.monotonic()
            log.info("step %d/%d  %s", step, self._steps, status, extra={FILE_ONLY: console.is_terminal})
