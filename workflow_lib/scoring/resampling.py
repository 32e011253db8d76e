"""How far a score can be trusted, by resampling whole units: records, or the groups of `group_by`.

A unit is two sums. For F1, its correct entities, and its gold and predicted ones together. Units with equal
counts are drawn as one, so the time does not grow with the corpus, and their order does not matter.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.settings import Frozen

RESAMPLES = 10_000
CONFIDENCE = 0.95
_AT_ONCE = 250

Units = Sequence[Sequence[int]]
Counts = NDArray[Any]
Measure = Callable[[Counts], Counts]
"""From the units' totals to the score."""


class Comparison(Frozen):
    difference: float
    """The first system's score, less the second's."""
    interval: list[float] | None
    p_value: float
    """Two-sided: how often chance alone gives a difference as large."""


def f1_interval(units: Units) -> list[float] | None:
    """The percentile bootstrap. A single unit has nothing to resample."""
    return _percentiles(_f1(_bootstrap(np.array(units)))) if len(units) > 1 else None


def paired_test(ours: Units | Counts, theirs: Units | Counts, *, measure: Measure | None = None) -> Comparison:
    """By default, of F1."""
    both, score = np.hstack([ours, theirs]), measure or _f1

    def difference(totals: Counts) -> Counts:
        return np.asarray(score(totals[..., :2]) - score(totals[..., 2:]))

    observed = float(difference(both.sum(axis=0)))
    return Comparison(
        difference=observed,
        interval=_percentiles(difference(_bootstrap(both))) if len(both) > 1 else None,
        p_value=_share_as_large(difference(_swapped(both)), observed),
    )


def seeds_test(units: Counts, ours: int, measure: Measure) -> Comparison:
    """Of two means over seeds. `units` has two columns for each seed, and the first `ours` seeds are one side's.

    The noise is that of drawing other units, plus that of each side's mean by Student's t.
    """

    def sides(totals: Counts) -> list[Counts]:
        return np.split(measure(totals.reshape(*totals.shape[:-1], -1, 2)), [ours], axis=-1)

    (left, right), resampled = sides(units.sum(axis=0)), sides(_bootstrap(units))
    observed, random = float(left.mean() - right.mean()), np.random.RandomState(0)
    noise = resampled[0].mean(axis=-1) - resampled[1].mean(axis=-1) - observed
    for side in (left, right):
        if (seeds := len(side)) > 1:
            noise += side.std(ddof=1) / seeds**0.5 * random.standard_t(seeds - 1, len(noise))
    interval = _percentiles(observed + noise)
    return Comparison(difference=observed, interval=interval, p_value=_share_as_large(noise, observed))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted for testing several things at once."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(1.0, float(value)) for value in adjusted]


def _share_as_large(differences: Counts, observed: float) -> float:
    return (1 + int((np.abs(differences) >= abs(observed) - 1e-12).sum())) / (1 + RESAMPLES)


def _bootstrap(units: Counts) -> Counts:
    kinds, frequencies = np.unique(units, axis=0, return_counts=True)
    shares = frequencies / len(units)
    return np.vstack([random.multinomial(len(units), shares, _AT_ONCE) @ kinds for random in _rounds()])


def _swapped(both: Counts) -> Counts:
    kinds, frequencies = np.unique(both, axis=0, return_counts=True)
    change = np.roll(kinds, 2, axis=1) - kinds
    swaps = (random.binomial(frequencies, 0.5, (_AT_ONCE, len(kinds))) for random in _rounds())
    return np.asarray(both.sum(axis=0) + np.vstack([swapped @ change for swapped in swaps]))


def _rounds() -> Iterator[np.random.RandomState]:
    """NumPy promises to keep RandomState's stream, so a published interval stays the same."""
    return map(np.random.RandomState, range(RESAMPLES // _AT_ONCE))


def _f1(totals: Counts) -> Counts:
    return np.asarray(2 * totals[..., 0] / np.maximum(totals[..., 1], 1))


def _percentiles(values: Counts) -> list[float]:
    return [float(bound) for bound in np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])]
