"""Decides, from the nodes' heartbeats, that training has stalled, and who is holding it up."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from workflow_lib.core.units import human_seconds
from workflow_lib.training.pulse import Position, patience
from workflow_lib.training.settings import WatchdogSettings

HEARTBEAT_SECONDS = 1.0
SILENT_SECONDS = 5 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class Heartbeat:
    host: str
    positions: dict[int, Position]
    frozen: list[int]
    """Ranks that the kernel reports as stopped, or stuck in I/O."""
    heard: float


class Watchdog:
    def __init__(self, settings: WatchdogSettings, nodes: int, clock: Callable[[], float] = monotonic) -> None:
        self._settings = settings
        self._nodes = nodes
        self._clock = clock
        self._latest: dict[int, Heartbeat] = {}
        self._moved = clock()

    def hear(self, node: int, host: str, positions: dict[int, Position], frozen: list[int]) -> None:
        if node not in self._latest or self._latest[node].positions != positions:
            self._moved = self._clock()
        self._latest[node] = Heartbeat(host, positions, frozen, self._clock())

    def stall(self) -> str | None:
        """What to tell the user, once no rank has moved for longer than its phase allows."""
        phases = {position.phase for beat in self._latest.values() for position in beat.positions.values()}
        waited = self._clock() - self._moved
        if waited <= max(patience(self._settings, phase) for phase in phases or {"start"}):
            return None
        return (
            f"Training stalled: nothing has moved for {human_seconds(waited)}. {self._culprit()} "
            "If it was only slow, raise watchdog.step_minutes or watchdog.io_minutes."
        )

    def _culprit(self) -> str:
        if missing := sorted(set(range(self._nodes)) - self._latest.keys()):
            return f"Node {missing[0]} never started."
        ranks = [(rank, position, beat) for beat in self._latest.values() for rank, position in beat.positions.items()]

        def suspicion(entry: tuple[int, Position, Heartbeat]) -> tuple[int, ...]:
            rank, position, beat = entry
            silent = self._clock() - beat.heard > SILENT_SECONDS
            at_work = position.phase not in ("pipeline", "sync")
            return silent, rank in beat.frozen, position.phase == "staging", -position.step, at_work, -position.beat

        worst = max(map(suspicion, ranks))
        suspects = sorted((entry for entry in ranks if suspicion(entry) == worst), key=lambda entry: entry[0])
        rank, position, beat = suspects[0]
        state = "is on a node that has gone silent, last" if worst[0] else "is frozen" if worst[1] else "is stuck"
        others = ", ".join(str(entry[0]) for entry in suspects[1:9])
        return (
            f"Rank {rank} on {beat.host} {state} at step {position.step}, phase '{position.phase}'"
            f"{f' (as are ranks {others})' if others else ''}. Its stack, if it could write one, is in its log."
        )
