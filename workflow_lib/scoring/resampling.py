"""How far a score can be trusted, by resampling whole units: records, or the groups of `group_by`.

A unit is two sums. For F1, its correct entities, and its gold and predicted ones together. Units with equal
counts are drawn as one, so the time does not grow with the corpus, and their order does not matter.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.settings import FrozenModel

NUM_RESAMPLES = 10_000
CONFIDENCE_LEVEL = 0.95
_RESAMPLES_PER_BATCH = 250

UnitCounts = Sequence[Sequence[int]]
Counts = NDArray[Any]
MetricFn = Callable[[Counts], Counts]
"""From the units' totals to the score."""


class SignificanceResult(FrozenModel):
    difference: float
    """The first system's score, less the second's."""
    interval: list[float] | None
    p_value: float
    """Two-sided: how often chance alone gives a difference as large."""


def bootstrap_f1_interval(units: UnitCounts) -> list[float] | None:
    """The percentile bootstrap. A single unit has nothing to resample."""
    return _percentile_interval(_f1(_bootstrap_totals(np.array(units)))) if len(units) > 1 else None


def paired_permutation_test(
    units_a: UnitCounts | Counts, units_b: UnitCounts | Counts, *, metric_fn: MetricFn | None = None
) -> SignificanceResult:
    """By default, of F1."""
    both, score = np.hstack([units_a, units_b]), metric_fn or _f1

    def difference(totals: Counts) -> Counts:
        return np.asarray(score(totals[..., :2]) - score(totals[..., 2:]))

    observed = float(difference(both.sum(axis=0)))
    return SignificanceResult(
        difference=observed,
        interval=_percentile_interval(difference(_bootstrap_totals(both))) if len(both) > 1 else None,
        p_value=_two_sided_p_value(difference(_permuted_totals(both)), observed),
    )


def multi_seed_test(units: Counts, num_seeds_a: int, metric_fn: MetricFn) -> SignificanceResult:
    """Of two means over seeds. `units` has two columns for each seed, and the first `ours` seeds are one side's.

    The noise is that of drawing other units, plus that of each side's mean by Student's t.
    """

    def sides(totals: Counts) -> list[Counts]:
        return np.split(metric_fn(totals.reshape(*totals.shape[:-1], -1, 2)), [num_seeds_a], axis=-1)

    (left, right), resampled = sides(units.sum(axis=0)), sides(_bootstrap_totals(units))
    observed, random = float(left.mean() - right.mean()), np.random.RandomState(0)
    noise = resampled[0].mean(axis=-1) - resampled[1].mean(axis=-1) - observed
    for side in (left, right):
        if (seeds := len(side)) > 1:
            noise += side.std(ddof=1) / seeds**0.5 * random.standard_t(seeds - 1, len(noise))
    interval = _percentile_interval(observed + noise)
    return SignificanceResult(difference=observed, interval=interval, p_value=_two_sided_p_value(noise, observed))


def holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjusted for testing several things at once."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(1.0, float(value)) for value in adjusted]


def _two_sided_p_value(differences: Counts, observed: float) -> float:
    return (1 + int((np.abs(differences) >= abs(observed) - 1e-12).sum())) / (1 + NUM_RESAMPLES)


def _bootstrap_totals(units: Counts) -> Counts:
    kinds, frequencies = np.unique(units, axis=0, return_counts=True)
    shares = frequencies / len(units)
    return np.vstack([random.multinomial(len(units), shares, _RESAMPLES_PER_BATCH) @ kinds for random in _batch_rngs()])


def _permuted_totals(both: Counts) -> Counts:
    kinds, frequencies = np.unique(both, axis=0, return_counts=True)
    change = np.roll(kinds, 2, axis=1) - kinds
    swaps = (random.binomial(frequencies, 0.5, (_RESAMPLES_PER_BATCH, len(kinds))) for random in _batch_rngs())
    return np.asarray(both.sum(axis=0) + np.vstack([swapped @ change for swapped in swaps]))


def _batch_rngs() -> Iterator[np.random.RandomState]:
    """NumPy promises to keep RandomState's stream, so a published interval stays the same."""
    return map(np.random.RandomState, range(NUM_RESAMPLES // _RESAMPLES_PER_BATCH))


def _f1(totals: Counts) -> Counts:
    return np.asarray(2 * totals[..., 0] / np.maximum(totals[..., 1], 1))


def _percentile_interval(values: Counts) -> list[float]:
    return [float(bound) for bound in np.quantile(values, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])]
