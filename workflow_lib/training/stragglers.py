"""Warns of a rank that keeps the others waiting."""

import logging

import numpy as np

WINDOW_STEPS = 20
"""Ranks are compared by their medians over this many steps, so that a slow start or one pause does not count."""
SLOWDOWN_THRESHOLD = 1.5
"""A straggler takes more than this multiple of the other ranks' time per token."""
MIN_DELAY_FRACTION = 0.1
"""A delay below this fraction of a step's time is noise, however large the slowdown."""

log = logging.getLogger(__name__)


class StragglerDetector:
    """Logs a warning, once per rank, for a rank that loads data or runs its forward pass slower than the others.

    The backward pass is not compared, since its all-reduce makes every rank as slow as the slowest.
    """

    def __init__(self) -> None:
        self._window: list[tuple[list[float], list[float], list[int], float]] = []
        self._reported_ranks: set[int] = set()

    def observe(self, data_wait: list[float], forward: list[float], tokens: list[int], step_seconds: float) -> None:
        """Takes one step's measurements. The lists hold each rank's seconds of waiting and computing, and tokens."""
        self._window.append((data_wait, forward, tokens, step_seconds))
        if len(self._window) < WINDOW_STEPS:
            return
        waits, forwards, work, step = (np.median(column, axis=0) for column in zip(*self._window, strict=True))
        self._window.clear()
        times = waits + forwards
        for rank in np.flatnonzero(work).tolist():
            others = [other for other in np.flatnonzero(work) if other != rank]
            if not others or rank in self._reported_ranks:
                continue
            expected = float(np.median(times[others] / work[others])) * work[rank]
            if times[rank] > SLOWDOWN_THRESHOLD * expected and times[rank] - expected > MIN_DELAY_FRACTION * step:
                self._reported_ranks.add(rank)
                log.warning(
                    f"Rank {rank} is a straggler: {times[rank] / expected:.1f} times as slow per token as the others, "
                    f"with {waits[rank]:.3f} s a step waiting for data and {forwards[rank]:.3f} s in the forward pass."
                )
