"""Tracks each rank's step and phase in a memory-mapped file, so that the watchdog can locate even a frozen rank."""

import faulthandler
import mmap
import struct
import time
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple, Self, get_args

from workflow_lib.training.settings import WatchdogSettings

Phase = Literal[
    "staging", "start", "load", "data", "forward", "backward", "update", "pipeline", "sync", "validate", "save", "done"
]
"""Names what a rank is doing.

In `staging` its node copies the data to local disk, in `start` the rank starts up, and in `load` it reads weights. In
`data` it waits for a step's batches, `update` is the optimizer's step, and in `sync` the ranks report to rank 0. A
pipeline stage is in `pipeline` between its forward passes: in a backward pass, in the update, or waiting.
`validate` also covers computing reference log-probabilities, and `save` also covers exporting the model. In `done` the
rank has finished its work and is about to exit.
"""
PHASES: tuple[Phase, ...] = get_args(Phase)

_SLOT = struct.Struct("qqq")


class RankProgress(NamedTuple):
    """Says how far a rank has come."""

    phase_count: int
    """The number of phases entered so far. Among ranks that do the same work, the others wait for the lowest."""
    step: int
    """The step that the rank is in, counted from 1, or 0 before its first."""
    phase: Phase


def phase_timeout_seconds(settings: WatchdogSettings, phase: Phase) -> float:
    """Returns how long a rank may stay in a phase before training counts as stalled."""
    is_io = phase in ("staging", "start", "load", "save", "done")
    return 60 * (settings.io_minutes if is_io else settings.step_minutes)


class SharedProgressTable:
    """Shares the progress of one node's ranks between processes, through a file with a slot for each rank."""

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._slots = mmap.mmap(file.fileno(), 0)

    @classmethod
    def create(cls, path: Path, num_ranks: int) -> Self:
        """Writes a new table with every rank in the phase `start`, and opens it."""
        path.write_bytes(_SLOT.pack(0, 0, PHASES.index("start")) * num_ranks)
        return cls(path)

    def write(self, local_rank: int, progress: RankProgress) -> None:
        """Overwrites one rank's slot."""
        _SLOT.pack_into(self._slots, local_rank * _SLOT.size, *progress[:2], PHASES.index(progress.phase))

    def read(self) -> list[RankProgress]:
        """Returns each rank's progress, in the order of local rank."""
        return [RankProgress(count, step, PHASES[phase]) for count, step, phase in _SLOT.iter_unpack(self._slots[:])]


class PhaseTracker:
    """Publishes one rank's current phase to the table, if there is one, and adds up the time spent in each phase."""

    def __init__(self, table: SharedProgressTable | None, local_rank: int, settings: WatchdogSettings) -> None:
        self.progress = RankProgress(0, 0, "start")
        self._table = table
        self._local_rank = local_rank
        self._settings = settings
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.perf_counter()

    def enter(self, phase: Phase, step: int | None = None) -> None:
        """Ends the current phase and begins another, in the same step unless `step` is given.

        With a table, it also schedules a dump of the stack, in case the phase lasts nearly to its time limit.
        """
        now = time.perf_counter()
        self._seconds[self.progress.phase] += now - self._since
        self._since = now
        self.progress = RankProgress(self.progress.phase_count + 1, self.progress.step if step is None else step, phase)
        if self._table:
            self._table.write(self._local_rank, self.progress)
            # Leaves a stack trace in the rank's log just before the watchdog would end the job.
            faulthandler.dump_traceback_later(0.9 * phase_timeout_seconds(self._settings, phase))

    def pop_phase_seconds(self) -> dict[str, float]:
        """Returns the seconds spent in each phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
