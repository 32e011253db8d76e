"""The likeliest sequence of tags in which every entity is well formed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow_lib.tagging.schemes import OUTSIDE, Scheme


def may_follow(previous: str, tag: str, scheme: Scheme) -> bool:
    """A sentence is taken to begin and end with O."""
    continues = tag != OUTSIDE and tag[0] not in (scheme.first, scheme.single)
    if continues:
        return previous[2:] == tag[2:] and previous[0] in (scheme.first, scheme.middle)
    return previous == OUTSIDE or previous[0] in (scheme.last, scheme.single)


class BestPath:
    """Viterbi, with every allowed transition free."""

    def __init__(self, tags: Sequence[str], scheme: Scheme) -> None:
        allowed = [[may_follow(previous, tag, scheme) for tag in (*tags, OUTSIDE)] for previous in (*tags, OUTSIDE)]
        costs = np.where(allowed, 0.0, -np.inf)
        self._between, self._opening, self._closing = costs[:-1, :-1], costs[-1, :-1], costs[:-1, -1]

    def __call__(self, probabilities: NDArray[Any]) -> list[int]:
        scores = np.log(np.maximum(probabilities, 1e-30))
        best, came_from = self._opening + scores[0], []
        for word in scores[1:]:
            ways = best[:, None] + self._between
            came_from.append(ways.argmax(axis=0))
            best = ways.max(axis=0) + word
        path = [int((best + self._closing).argmax())]
        for pointers in reversed(came_from):
            path.append(int(pointers[path[-1]]))
        return path[::-1]
