"""Computes confidence intervals and significance tests by resampling units: records, or the groups of `group_by`.

A unit is a numerator and a denominator. For F1 these are its correct entities, and its gold plus predicted entities.
Units with equal counts are drawn together, so the time does not grow with the corpus, and their order does not matter.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.settings import FrozenModel

NUM_RESAMPLES = 10_000
"""The number of bootstrap resamples, or of random permutations, behind each interval or p-value."""
CONFIDENCE_LEVEL = 0.95
"""The coverage of every confidence interval here."""
_RESAMPLES_PER_BATCH = 250

UnitCounts = Sequence[Sequence[int]]
"""A numerator and a denominator for each unit."""
Counts = NDArray[Any]
"""An array of units, of their sums, or of the scores computed from such sums."""
MetricFn = Callable[[Counts], Counts]
"""Computes scores from summed units, given with the numerator and the denominator on the last axis."""


class SignificanceResult(FrozenModel):
    """Holds the outcome of a test between two systems' scores."""

    difference: float
    """The first system's score minus the second's."""
    interval: list[float] | None
    """The 95% confidence interval of the difference, or None if there is only one unit."""
    p_value: float
    """The two-sided probability that chance alone gives a difference this large."""


def bootstrap_f1_interval(units: UnitCounts) -> list[float] | None:
    """Returns the 95% percentile bootstrap interval of F1, or None if there are fewer than two units."""
    return _percentile_interval(_f1(_bootstrap_totals(np.array(units)))) if len(units) > 1 else None


def paired_permutation_test(
    units_a: UnitCounts | Counts, units_b: UnitCounts | Counts, *, metric_fn: MetricFn | None = None
) -> SignificanceResult:
    """Tests two systems' scores, by default F1, by swapping their counts on each unit at random."""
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
    """Tests the difference between two systems' mean scores over seeds.

    `units` has a row for each unit and two columns for each seed, with the `num_seeds_a` seeds of system A first.
    The noise is the bootstrap's over units, plus the uncertainty of each system's mean by Student's t.
    """

    def scores_by_system(totals: Counts) -> list[Counts]:
        return np.split(metric_fn(totals.reshape(*totals.shape[:-1], -1, 2)), [num_seeds_a], axis=-1)

    (a, b), resampled = scores_by_system(units.sum(axis=0)), scores_by_system(_bootstrap_totals(units))
    observed, rng = float(a.mean() - b.mean()), np.random.RandomState(0)
    noise = resampled[0].mean(axis=-1) - resampled[1].mean(axis=-1) - observed
    for scores in (a, b):
        if (seeds := len(scores)) > 1:
            noise += scores.std(ddof=1) / seeds**0.5 * rng.standard_t(seeds - 1, len(noise))
    interval = _percentile_interval(observed + noise)
    return SignificanceResult(difference=observed, interval=interval, p_value=_two_sided_p_value(noise, observed))


def holm_correction(p_values: Sequence[float]) -> list[float]:
    """Returns the p-values, in the same order, adjusted for multiple tests by the Holm-Bonferroni method."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(1.0, float(value)) for value in adjusted]


def _two_sided_p_value(differences: Counts, observed: float) -> float:
    return (1 + int((np.abs(differences) >= abs(observed) - 1e-12).sum())) / (1 + NUM_RESAMPLES)


def _bootstrap_totals(units: Counts) -> Counts:
    """Returns the column sums of each bootstrap resample of the units."""
    distinct, frequencies = np.unique(units, axis=0, return_counts=True)
    probs = frequencies / len(units)
    return np.vstack([rng.multinomial(len(units), probs, _RESAMPLES_PER_BATCH) @ distinct for rng in _batch_rngs()])


def _permuted_totals(both: Counts) -> Counts:
    """Returns the column sums after each random swap of the two systems' counts within units."""
    distinct, frequencies = np.unique(both, axis=0, return_counts=True)
    change = np.roll(distinct, 2, axis=1) - distinct
    swaps = (rng.binomial(frequencies, 0.5, (_RESAMPLES_PER_BATCH, len(distinct))) for rng in _batch_rngs())
    return np.asarray(both.sum(axis=0) + np.vstack([swapped @ change for swapped in swaps]))


def _batch_rngs() -> Iterator[np.random.RandomState]:
    """Yields a generator for each batch. NumPy keeps RandomState's stream fixed, so a published interval stays true."""
    return map(np.random.RandomState, range(NUM_RESAMPLES // _RESAMPLES_PER_BATCH))


def _f1(totals: Counts) -> Counts:
    return np.asarray(2 * totals[..., 0] / np.maximum(totals[..., 1], 1))


def _percentile_interval(values: Counts) -> list[float]:
    return [float(bound) for bound in np.quantile(values, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])]
