"""Sequences of tags in which every entity is well formed: the best one, and how likely a part of it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow_lib.tagging.schemes import OUTSIDE, Scheme

Scores = NDArray[Any]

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


def best_path(emissions: Scores, transitions: Scores) -> list[int]:
    """Viterbi. Both are in logarithms, with minus infinity for what is forbidden."""
    between, best, came_from = transitions[:EDGE, :EDGE], transitions[EDGE, :EDGE] + emissions[0], []
    for word in emissions[1:]:
        ways = best[:, None] + between
        came_from.append(ways.argmax(axis=0))
        best = ways.max(axis=0) + word
    path = [int((best + transitions[:EDGE, EDGE]).argmax())]
    for pointers in reversed(came_from):
        path.append(int(pointers[path[-1]]))
    return path[::-1]


def marginals(emissions: Scores, transitions: Scores) -> Scores:
    """The probability of each tag at each word, over all paths."""
    between = transitions[:EDGE, :EDGE]
    before, after = [transitions[EDGE, :EDGE]], [transitions[:EDGE, EDGE]]
    for earlier, later in zip(emissions[:-1], emissions[:0:-1], strict=True):
        before.append(np.logaddexp.reduce((before[-1] + earlier)[:, None] + between, axis=0))
        after.append(np.logaddexp.reduce(between + (later + after[-1]), axis=1))
    joint = np.array(before) + emissions + np.array(after[::-1])
    return np.asarray(np.exp(joint - np.logaddexp.reduce(joint, axis=1, keepdims=True)))
