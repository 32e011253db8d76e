"""How far an F1 can be trusted, by resampling whole units: sentences, or the groups of `group_by`.

A unit is two counts: its correct entities, and its gold and predicted ones together. Units with equal
counts are drawn as one, so the time does not grow with the corpus, and their order does not matter.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.settings import Frozen

RESAMPLES = 10_000
CONFIDENCE = 0.95
_AT_ONCE = 250

Units = Sequence[Sequence[int]]
Counts = NDArray[Any]


class Comparison(Frozen):
    difference: float
    """The first system's F1, less the second's."""
    interval: list[float] | None
    p_value: float
    """Two-sided: how often swapping the two systems' outputs at random gives a difference as large."""


def f1_interval(units: Units) -> list[float] | None:
    """The percentile bootstrap. A single unit has nothing to resample."""
    return _percentiles(_f1(_bootstrap(np.array(units)))) if len(units) > 1 else None


def paired_test(ours: Units, theirs: Units) -> Comparison:
    both = np.hstack([ours, theirs])
    observed = float(_difference(both.sum(axis=0)))
    as_large = np.abs(_difference(_swapped(both))) >= abs(observed) - 1e-12
    return Comparison(
        difference=observed,
        interval=_percentiles(_difference(_bootstrap(both))) if len(both) > 1 else None,
        p_value=(1 + int(as_large.sum())) / (1 + RESAMPLES),
    )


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


def _difference(totals: Counts) -> Counts:
    return np.asarray(_f1(totals[..., :2]) - _f1(totals[..., 2:]))


def _percentiles(values: Counts) -> list[float]:
    return [float(bound) for bound in np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])]
