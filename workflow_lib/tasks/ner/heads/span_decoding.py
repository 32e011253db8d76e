"""Chooses entities from span logits, of which there is one for each first word, width and type."""

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.tagged_text import Span

PRIOR_LOGIT = -4.0
"""A constant that the `span` and `biaffine` heads add to every logit, so that a new head predicts few entities.

It is added in training and in prediction alike. The logits that this module's functions get already include it.
"""


def find_positive_spans(logits: Array, types: list[str]) -> dict[Span, float]:
    """Returns the logit of each span whose logit is positive. `logits` has the axes `(first word, width - 1, type)`."""
    cells = np.argwhere(logits > 0).tolist()
    return {
        Span(types[label], start, start + extra + 1): float(logits[start, extra, label])
        for start, extra, label in cells
        if start + extra < len(logits)
    }


def select_non_overlapping(span_scores: dict[Span, float]) -> list[Span]:
    """Returns the set of disjoint spans that has the greatest total score, by dynamic programming."""
    ending_at: dict[int, list[Span]] = {}
    for span in span_scores:
        ending_at.setdefault(span.end, []).append(span)
    best: list[tuple[float, Span | None]] = [(0.0, None)]
    for end in range(1, max(ending_at, default=0) + 1):
        options = ((best[span.start][0] + span_scores[span], span) for span in ending_at.get(end, ()))
        best.append(max([(best[-1][0], None), *options], key=lambda option: option[0]))
    chosen, end = [], len(best) - 1
    while end:
        last = best[end][1]
        if last:
            chosen.append(last)
        end = last.start if last else end - 1
    return chosen


def sigmoid(logit: float) -> float:
    """Returns the probability for a logit, without overflow."""
    return float(np.exp(-np.logaddexp(0, -logit)))
