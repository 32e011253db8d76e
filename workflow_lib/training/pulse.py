"""Where each rank is, kept in a small shared file so that even a frozen rank can be found."""

import faulthandler
import mmap
import struct
import time
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from workflow_lib.training.settings import WatchdogSettings

Phase = Literal[
    "staging", "start", "load", "data", "forward", "backward", "update", "pipeline", "sync", "validate", "save", "done"
]
"""A pipeline stage is in `pipeline` between its forward passes: in a backward pass, the update, or waiting."""
PHASES: tuple[Phase, ...] = get_args(Phase)

_SLOT = struct.Struct("qqq")


class Position(NamedTuple):
    beat: int
    """Phases entered so far. Of ranks that do the same work, the lowest is what the others wait for."""
    step: int
    phase: Phase


def patience(settings: WatchdogSettings, phase: Phase) -> float:
    is_io = phase in ("staging", "start", "load", "save", "done")
    return 60 * (settings.io_minutes if is_io else settings.step_minutes)


class PulseBoard:
    """A slot for each rank of one node."""

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._slots = mmap.mmap(file.fileno(), 0)

    @classmethod
    def create(cls, path: Path, ranks: int) -> "PulseBoard":
        path.write_bytes(_SLOT.pack(0, 0, PHASES.index("start")) * ranks)
        return cls(path)

    def write(self, local_rank: int, position: Position) -> None:
        _SLOT.pack_into(self._slots, local_rank * _SLOT.size, *position[:2], PHASES.index(position.phase))

    def read(self) -> list[Position]:
        return [Position(beat, step, PHASES[phase]) for beat, step, phase in _SLOT.iter_unpack(self._slots[:])]


class Pulse:
    """One rank's side: announces each phase, and adds up the time spent in it."""

    def __init__(self, board: PulseBoard | None, local_rank: int, settings: WatchdogSettings) -> None:
        self.position = Position(0, 0, "start")
        self._board = board
        self._local_rank = local_rank
        self._settings = settings
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.perf_counter()

    def enter(self, phase: Phase, step: int | None = None) -> None:
        now = time.perf_counter()
        self._seconds[self.position.phase] += now - self._since
        self._since = now
        self.position = Position(self.position.beat + 1, self.position.step if step is None else step, phase)
        if self._board:
            self._board.write(self._local_rank, self.position)
            # Leaves a stack in the rank's log just before the watchdog would end the job.
            faulthandler.dump_traceback_later(0.9 * patience(self._settings, phase))

    def take_seconds(self) -> dict[str, float]:
        """By phase, since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
