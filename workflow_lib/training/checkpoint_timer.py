"""Decides when a timed save is due, and when the job has just enough time left for a last save.

An attempt is one launch of a training. A save is resumable if it includes the optimizer's state.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from workflow_lib.core.settings import VersionedModel

SHUTDOWN_SECONDS = 15
"""The time allowed for the processes to exit, and for clocks that differ between nodes."""


class SaveDuration(VersionedModel):
    """Records how long the last resumable save took, so that the next attempt can allow for it from its first step."""

    seconds: float


@dataclass
class CheckpointTimer:
    """Times steps and saves against the save interval and the job's deadline. Only resumable saves count."""

    every_minutes: float | None
    """The interval between timed saves, or None for no timed saves."""
    deadline: float | None
    """When the job's time runs out, as a reading of `clock`, or None if it has no time limit."""
    save_seconds: float | None
    """How long the last save took to commit, or None before the training's first. The caller sets it."""
    validation_seconds: float = 0.0
    """How long this attempt's last validation took, or 0 before its first. The caller sets it after each validation."""
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        self._last_save = self.clock()
        self._has_started_save = False
        self._step_seconds = deque([0.0], maxlen=20)

    @property
    def margin_seconds(self) -> float:
        """Returns how long before the deadline training must be told to stop, to have time for a last save.

        The ranks learn of a stop a step late, and may have a save under way. So the margin is three times the last
        save, four times the slowest recent step, the last validation, and `SHUTDOWN_SECONDS`. What has not been
        measured counts as 0, so an attempt's first validation may overrun the deadline.
        """
        return 3 * (self.save_seconds or 0) + 4 * max(self._step_seconds) + self.validation_seconds + SHUTDOWN_SECONDS

    def record_step(self, seconds: float) -> None:
        """Notes how long a step took."""
        self._step_seconds.append(seconds)

    def start_save(self) -> None:
        """Restarts the interval."""
        self._last_save, self._has_started_save = self.clock(), True

    def is_save_due(self) -> bool:
        """Returns whether the interval has passed. Under a deadline the first save is due at once, to measure it."""
        unmeasured = self.deadline is not None and self.save_seconds is None and not self._has_started_save
        return unmeasured or self.clock() - self._last_save >= 60 * (self.every_minutes or math.inf)

    def is_deadline_near(self) -> bool:
        """Returns whether the deadline is within `margin_seconds`."""
        return self.deadline is not None and self.clock() + self.margin_seconds >= self.deadline
