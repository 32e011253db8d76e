"""Decides, from the nodes' heartbeats, that training has stalled, and who is holding it up."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from workflow_lib.core.formatting import format_duration
from workflow_lib.training.phase_tracker import RankProgress, phase_timeout_seconds
from workflow_lib.training.settings import WatchdogSettings

HEARTBEAT_SECONDS = 1.0
HEARTBEAT_TIMEOUT_SECONDS = 5 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class Heartbeat:
    host: str
    progress_by_rank: dict[int, RankProgress]
    frozen_ranks: list[int]
    """Ranks that the kernel reports as stopped, or stuck in I/O."""
    received_at: float


class Watchdog:
    def __init__(self, settings: WatchdogSettings, num_nodes: int, clock: Callable[[], float] = monotonic) -> None:
        self._settings = settings
        self._nodes = num_nodes
        self._clock = clock
        self._latest: dict[int, Heartbeat] = {}
        self._last_progress_at = clock()

    def record_heartbeat(
        self, node_rank: int, host: str, progress_by_rank: dict[int, RankProgress], frozen_ranks: list[int]
    ) -> None:
        if node_rank not in self._latest or self._latest[node_rank].progress_by_rank != progress_by_rank:
            self._last_progress_at = self._clock()
        self._latest[node_rank] = Heartbeat(host, progress_by_rank, frozen_ranks, self._clock())

    def detect_stall(self) -> str | None:
        """What to tell the user, once no rank has moved for longer than its phase allows."""
        phases = {position.phase for beat in self._latest.values() for position in beat.progress_by_rank.values()}
        waited = self._clock() - self._last_progress_at
        if waited <= max(phase_timeout_seconds(self._settings, phase) for phase in phases or {"start"}):
            return None
        return (
            f"Training stalled: nothing has moved for {format_duration(waited)}. {self._describe_stalled_rank()} "
            "If it was only slow, raise watchdog.step_minutes or watchdog.io_minutes."
        )

    def _describe_stalled_rank(self) -> str:
        if missing := sorted(set(range(self._nodes)) - self._latest.keys()):
            return f"Node {missing[0]} never started."
        ranks = [
            (rank, position, beat) for beat in self._latest.values() for rank, position in beat.progress_by_rank.items()
        ]

        def suspicion(entry: tuple[int, RankProgress, Heartbeat]) -> tuple[int, ...]:
            rank, position, beat = entry
            silent = self._clock() - beat.received_at > HEARTBEAT_TIMEOUT_SECONDS
            at_work = position.phase not in ("pipeline", "sync")
            return (
                silent,
                rank in beat.frozen_ranks,
                position.phase == "staging",
                -position.step,
                at_work,
                -position.phase_count,
            )

        worst = max(map(suspicion, ranks))
        suspects = sorted((entry for entry in ranks if suspicion(entry) == worst), key=lambda entry: entry[0])
        rank, position, beat = suspects[0]
        state = "is on a node that has gone silent, last" if worst[0] else "is frozen" if worst[1] else "is stuck"
        others = ", ".join(str(entry[0]) for entry in suspects[1:9])
        return (
            f"Rank {rank} on {beat.host} {state} at step {position.step}, phase '{position.phase}'"
            f"{f' (as are ranks {others})' if others else ''}. Its stack, if it could write one, is in its log."
        )
