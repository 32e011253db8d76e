"""Which tag may follow which, in a sequence whose entities are all well formed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow_lib.tagging.schemes import OUTSIDE, Scheme

EDGE = -1
"""In a table of transitions, the last row is from the sentence's start, and the last column to its end."""


def may_follow(previous: str, tag: str, scheme: Scheme) -> bool:
    continues = tag != OUTSIDE and tag[0] not in (scheme.first, scheme.single)
    if continues:
        return previous[2:] == tag[2:] and previous[0] in (scheme.first, scheme.middle)
    return previous == OUTSIDE or previous[0] in (scheme.last, scheme.single)


def allowed_transitions(tags: Sequence[str], scheme: Scheme) -> NDArray[np.bool_]:
    """A sentence is taken to begin and end with O."""
    return np.array([[may_follow(previous, tag, scheme) for tag in (*tags, OUTSIDE)] for previous in (*tags, OUTSIDE)])
