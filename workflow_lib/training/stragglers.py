"""Warns of a rank that keeps the others waiting."""

import logging
from collections.abc import Sequence

import numpy as np

WINDOW_STEPS = 20
SLOWER_BY = 1.5
NOTICEABLE_SHARE = 0.1
"""Of the steps' time. Less is noise, however large the ratio."""

log = logging.getLogger(__name__)


class StragglerWatch:
    """Compares the time before the gradients meet. After that, every rank takes as long as the slowest."""

    def __init__(self) -> None:
        self._window: list[tuple[Sequence[float], Sequence[float], Sequence[int], float]] = []
        self._named: set[int] = set()

    def observe(self, data: Sequence[float], forward: Sequence[float], tokens: Sequence[int], seconds: float) -> None:
        self._window.append((data, forward, tokens, seconds))
        if len(self._window) < WINDOW_STEPS:
            return
        # Medians over the steps, so that one slow start or one pause is not a straggler.
        waits, forwards, work, step = (np.median(column, axis=0) for column in zip(*self._window, strict=True))
        self._window.clear()
        own = waits + forwards
        for rank in np.flatnonzero(work).tolist():
            others = [other for other in np.flatnonzero(work) if other != rank]
            if not others or rank in self._named:
                continue
            expected = float(np.median(own[others] / work[others])) * work[rank]
            if own[rank] > SLOWER_BY * expected and own[rank] - expected > NOTICEABLE_SHARE * step:
                self._named.add(rank)
                log.warning(
                    "Rank %d is a straggler: %.1f times as slow per token as the others, "
                    "with %.3f s a step waiting for data and %.3f s in the forward pass.",
                    *(rank, own[rank] / expected, waits[rank], forwards[rank]),
                )
