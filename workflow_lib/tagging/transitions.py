"""Says which tag may follow which in a well-formed sequence, for constrained decoding and for a CRF."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow_lib.tagging.schemes import OUTSIDE_TAG, TagScheme

BOUNDARY_INDEX = -1
"""In a transition matrix, the index of the row for the sentence's start, and of the column for its end."""


def is_transition_allowed(previous: str, tag: str, scheme: TagScheme) -> bool:
    """Returns whether `tag` may directly follow `previous`."""
    continues = tag != OUTSIDE_TAG and tag[0] not in (scheme.first, scheme.single)
    if continues:
        return previous[2:] == tag[2:] and previous[0] in (scheme.first, scheme.middle)
    return previous == OUTSIDE_TAG or previous[0] in (scheme.last, scheme.single)


def allowed_transitions(tags: Sequence[str], scheme: TagScheme) -> NDArray[np.bool_]:
    """Returns a matrix whose [i, j] says whether tag j may follow tag i.

    It has one more row and column, at `BOUNDARY_INDEX`, for the sentence's start and end, which behave as O.
    """
    states = [*tags, OUTSIDE_TAG]
    return np.array([[is_transition_allowed(previous, tag, scheme) for tag in states] for previous in states])
