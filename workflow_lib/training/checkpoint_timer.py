"""Knows when a timed save is due, and when the job has just enough time left for a last one."""

import math
import time
from collections import deque
from collections.abc import Callable

from workflow_lib.core.settings import VersionedModel

SHUTDOWN_SECONDS = 15
"""For the processes to end, and for clocks that differ."""


class SaveDuration(VersionedModel):
    seconds: float


class CheckpointTimer:
    """Counts only saves that training can resume from."""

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
        self._save_seconds = save_seconds
        self.validation_seconds = 0.0

    @property
    def margin_seconds(self) -> float:
        return 2 * ((self._save_seconds or 0) + max(self._step_seconds)) + self.validation_seconds + SHUTDOWN_SECONDS

    def record_step(self, seconds: float) -> None:
        self._step_seconds.append(seconds)

    def record_save(self, seconds: float) -> None:
        self._last_save = self._clock()
        self._save_seconds = seconds

    def is_save_due(self) -> bool:
        """Under a time limit the first save comes at once, since the margin needs its measure."""
        unmeasured = self._deadline is not None and self._save_seconds is None
        return unmeasured or self._clock() - self._last_save >= self._interval

    def is_deadline_near(self) -> bool:
        return self._deadline is not None and self._clock() + self.margin_seconds >= self._deadline
