"""Which tag may follow which, in a sequence whose entities are all well formed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workflow_lib.tagging.schemes import OUTSIDE_TAG, TagScheme

BOUNDARY_INDEX = -1
"""In a table of transitions, the last row is from the sentence's start, and the last column to its end."""


def is_transition_allowed(previous: str, tag: str, scheme: TagScheme) -> bool:
    continues = tag != OUTSIDE_TAG and tag[0] not in (scheme.first, scheme.single)
    if continues:
        return previous[2:] == tag[2:] and previous[0] in (scheme.first, scheme.middle)
    return previous == OUTSIDE_TAG or previous[0] in (scheme.last, scheme.single)


def allowed_transitions(tags: Sequence[str], scheme: TagScheme) -> NDArray[np.bool_]:
    """A sentence is taken to begin and end with O."""
    return np.array(
        [
            [is_transition_allowed(previous, tag, scheme) for tag in (*tags, OUTSIDE_TAG)]
            for previous in (*tags, OUTSIDE_TAG)
        ]
    )
