"""Decides from the nodes' heartbeats whether training has stalled, and which rank is holding it up."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from workflow_lib.core.formatting import format_duration
from workflow_lib.training.phase_tracker import RankProgress, phase_timeout_seconds
from workflow_lib.training.settings import WatchdogSettings

HEARTBEAT_SECONDS = 1.0
"""The time between a node's heartbeats."""
HEARTBEAT_TIMEOUT_SECONDS = 5 * HEARTBEAT_SECONDS
"""A node whose last heartbeat is older than this counts as silent. That only decides who is blamed for a stall."""


@dataclass(frozen=True)
class Heartbeat:
    """Holds a node's report of its ranks' progress."""

    host: str
    progress_by_rank: dict[int, RankProgress]
    frozen_ranks: list[int]
    """The ranks that the kernel reports as stopped, or stuck in I/O."""
    received_at: float
    """When the heartbeat arrived, in seconds on the watchdog's clock."""


class Watchdog:
    """Keeps each node's latest heartbeat, and the time at which any rank last made progress."""

    def __init__(self, settings: WatchdogSettings, num_nodes: int, clock: Callable[[], float] = monotonic) -> None:
        self._settings = settings
        self._num_nodes = num_nodes
        self._clock = clock
        self._latest: dict[int, Heartbeat] = {}
        self._last_progress_at = clock()

    def record_heartbeat(
        self, node_rank: int, host: str, progress_by_rank: dict[int, RankProgress], frozen_ranks: list[int]
    ) -> None:
        """Takes a node's heartbeat, which counts as progress if it is the node's first or any rank has moved."""
        if node_rank not in self._latest or self._latest[node_rank].progress_by_rank != progress_by_rank:
            self._last_progress_at = self._clock()
        self._latest[node_rank] = Heartbeat(host, progress_by_rank, frozen_ranks, self._clock())

    def detect_stall(self) -> str | None:
        """Returns a message for the user if no rank has moved within its phase's time limit, and otherwise None."""
        phases = {progress.phase for beat in self._latest.values() for progress in beat.progress_by_rank.values()}
        waited = self._clock() - self._last_progress_at
        if waited <= max(phase_timeout_seconds(self._settings, phase) for phase in phases or {"start"}):
            return None
        return (
            f"Training stalled: nothing has moved for {format_duration(waited)}. {self._describe_stalled_rank()} "
            "If training was only slow, raise watchdog.step_minutes or watchdog.io_minutes."
        )

    def _describe_stalled_rank(self) -> str:
        if missing := sorted(set(range(self._num_nodes)) - self._latest.keys()):
            return f"Node {missing[0]} never started."
        beats = {rank: beat for beat in self._latest.values() for rank in beat.progress_by_rank}
        suspicion = {rank: self._rate_suspicion(rank, beats[rank]) for rank in sorted(beats)}
        worst = max(suspicion.values())
        rank, *others = (rank for rank in suspicion if suspicion[rank] == worst)
        silent, frozen, progress = worst[0], worst[1], beats[rank].progress_by_rank[rank]
        if len(others) + 1 == len(beats) > 1 and not (silent or frozen):
            return (
                f"Every rank is stuck at step {progress.step}, phase '{progress.phase}'. Any stack traces are in "
                "rank-N.log. To find a GPU that hangs, run again with CUDA_LAUNCH_BLOCKING=1."
            )
        state = "is on a node that has gone silent, last" if silent else "is frozen" if frozen else "is stuck"
        also = f" (as are ranks {', '.join(map(str, others[:8]))})" if others else ""
        return (
            f"Rank {rank} on {beats[rank].host} {state} at step {progress.step}, phase '{progress.phase}'{also}. "
            f"If the rank could write a stack trace, it is in rank-{rank}.log."
        )

    def _rate_suspicion(self, rank: int, beat: Heartbeat) -> tuple[int, ...]:
        """Returns a sort key that is highest for the rank that the others are most likely waiting for."""
        phase_count, step, phase = beat.progress_by_rank[rank]
        silent = self._clock() - beat.received_at > HEARTBEAT_TIMEOUT_SECONDS
        at_work = phase not in ("pipeline", "sync")
        return silent, rank in beat.frozen_ranks, phase == "staging", -step, at_work, -phase_count
