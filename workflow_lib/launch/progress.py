"""Shows training's progress: a bar in a terminal, and a plain line now and then in the log."""

import logging
import time
from collections import deque
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from workflow_lib.core.console import FILE_ONLY, console
from workflow_lib.core.formatting import format_duration

LOG_INTERVAL_SECONDS = 30
"""The least time between two lines of progress in the log. The last step is always logged."""
SMOOTHING_WINDOW_STEPS = 50
"""The loss and the speed that are shown are means over this many steps."""

log = logging.getLogger(__name__)


class TrainingProgress:
    """Shows the step, loss, speed and remaining time of a training, while it is entered as a context."""

    def __init__(self, name: str, completed_steps: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=SMOOTHING_WINDOW_STEPS)
        self._last_logged_at = -float("inf")
        columns = (TextColumn(name, markup=False), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2)
        self._task = self._bar.add_task("starting", total=total_steps, completed=completed_steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def advance(self, step: int, loss: float, tokens: int, seconds: float) -> None:
        """Updates the display for a finished step, given that step's loss, token count and duration."""
        self._recent.append((loss, tokens, seconds))
        mean_loss, mean_tokens, mean_time = (sum(values) / len(values) for values in zip(*self._recent, strict=True))
        eta = format_duration((self._total_steps - step) * mean_time)
        status = f"loss {mean_loss:.4f}  {mean_tokens / mean_time:,.0f} tokens/s  ETA {eta}"
        self._bar.update(self._task, completed=step, description=status)
        if time.monotonic() - self._last_logged_at >= LOG_INTERVAL_SECONDS or step == self._total_steps:
            self._last_logged_at = time.monotonic()
            log.info("step %d/%d  %s", step, self._total_steps, status, extra={FILE_ONLY: console.is_terminal})
