"""Warns of a rank that keeps the others waiting."""

import logging
from collections.abc import Sequence

import numpy as np

WINDOW_STEPS = 20
SLOWDOWN_THRESHOLD = 1.5
MIN_DELAY_FRACTION = 0.1
"""Of the steps' time. Less is noise, however large the ratio."""

log = logging.getLogger(__name__)


class StragglerDetector:
    """Compares the time before the gradients meet. After that, every rank takes as long as the slowest."""

    def __init__(self) -> None:
        self._window: list[tuple[Sequence[float], Sequence[float], Sequence[int], float]] = []
        self._reported_ranks: set[int] = set()

    def observe(
        self,
        data_seconds: Sequence[float],
        forward_seconds: Sequence[float],
        tokens: Sequence[int],
        step_seconds: float,
    ) -> None:
        self._window.append((data_seconds, forward_seconds, tokens, step_seconds))
        if len(self._window) < WINDOW_STEPS:
            return
        # Medians over the steps, so that one slow start or one pause is not a straggler.
        waits, forwards, work, step = (np.median(column, axis=0) for column in zip(*self._window, strict=True))
        self._window.clear()
        own = waits + forwards
        for rank in np.flatnonzero(work).tolist():
            others = [other for other in np.flatnonzero(work) if other != rank]
            if not others or rank in self._reported_ranks:
                continue
            expected = float(np.median(own[others] / work[others])) * work[rank]
            if own[rank] > SLOWDOWN_THRESHOLD * expected and own[rank] - expected > MIN_DELAY_FRACTION * step:
                self._reported_ranks.add(rank)
                log.warning(
                    "Rank %d is a straggler: %.1f times as slow per token as the others, "
                    "with %.3f s a step waiting for data and %.3f s in the forward pass.",
                    *(rank, own[rank] / expected, waits[rank], forwards[rank]),
                )
