"""Defines a model's stored held-out scores, which allow a paired test even after the predictions and data are gone."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from workflow_lib.core.digests import digest_value
from workflow_lib.core.records import Record
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.scoring.resampling import Counts, SignificanceResult, multi_seed_test, paired_permutation_test

WITHOUT_LEAKS_SUFFIX = " without leaks"
"""Appended to a split's name for its scores without the records that are also in the training data."""
MAX_RESAMPLING_UNITS = 1000
"""If there are more distinct units than this, `compare_scores` sums them round-robin into this many.

A unit is a record or a group of records. Pooling keeps the test valid, and bounds its time.
"""


class RecordScore(NamedTuple):
    """Holds one record's part in the primary metric, which is the sum of all `value` over the sum of all `weight`."""

    record: Record
    value: float
    weight: float


def sum_by_group(record_scores: Iterable[RecordScore]) -> list[tuple[float, float]]:
    """Returns the summed value and weight of each resampling unit: a group, or a record that has no group."""
    units: dict[str | int, tuple[float, float]] = {}
    for record, value, weight in record_scores:
        key = record.group or record.index
        total_value, total_weight = units.get(key, (0, 0))
        units[key] = (total_value + value, total_weight + weight)
    return list(units.values())


def digest_basis(
    shards: Sequence[str], metric: str, tokens: Sequence[str] | bool = False, excluded: Iterable[int] = ()
) -> str:
    """Returns `SplitScores.basis`. `tokens` says what decides the tokens, for a metric that is a mean over them."""
    return digest_value([shards, metric, tokens, *sorted(excluded)])


class SplitScores(FrozenModel):
    """Holds a model's scores on one split."""

    headline: dict[str, float]
    """The summary metrics by name. The first is the primary metric, which is ranked and tested."""
    lower_is_better: bool
    """Whether a lower primary metric is better, as for a loss."""
    exponential: bool
    """Whether the primary metric is the exponential of the units' ratio, as perplexity is."""
    basis: str
    """A digest of the gold data and the metric. Only scores with the same digest can be compared."""
    units: list[tuple[float, float]]
    """The primary metric's numerator and denominator for each record or group."""
    leaked: int = 0
    """How many of the split's records were among the training data. 0 in the entry that leaves those records out."""

    @property
    def primary_metric(self) -> str:
        """The name of the primary metric."""
        return next(iter(self.headline))

    @property
    def primary_value(self) -> float:
        """The value of the primary metric."""
        return self.headline[self.primary_metric]

    def metric_from_totals(self, totals: Counts) -> Counts:
        """Computes the primary metric from summed units, with the numerator and the denominator on the last axis."""
        ratio = totals[..., 0] / np.where(totals[..., 1], totals[..., 1], 1)
        return np.asarray(np.exp(np.minimum(ratio, 700)) if self.exponential else ratio)


class Scorecard(VersionedModel):
    """Holds a run's scores on all held-out splits, and the digests that `audit --verify` checks them by."""

    format_version: int = 2
    """The version of the stored file. Version 1 lacks the digests in `gold` and `files`."""
    run: str | None = None
    """The name of the run that was scored, as several runs can share a model. None only in an older file that does not
    store the name.
    """
    splits: dict[str, SplitScores]
    """Maps `dataset/split` to its scores. A split with leaks has a second entry, ending in `WITHOUT_LEAKS_SUFFIX`."""
    warnings: list[str] = Field(default_factory=list)
    """Caveats to show beside the scores, such as that a split has leaked records."""
    gold: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Maps `dataset/split` to the raw `files` and `shards` that were scored, and to the dataset's `settings`."""
    files: dict[str, str] = Field(default_factory=dict)
    """The digests of the model's provenance, the predictions and the metrics, by their paths in the run's folder."""


def compare_scores(scores_a: Sequence[SplitScores], scores_b: Sequence[SplitScores]) -> SignificanceResult | None:
    """Tests A's primary metric against B's, given each side's scores by seed.

    Returns None if the scores differ in their `basis` or number of units, or have no units.
    """
    both = [*scores_a, *scores_b]
    if len({(scores.basis, len(scores.units)) for scores in both}) > 1 or not scores_a[0].units:
        return None
    units = np.hstack([scores.units for scores in both])
    if len(np.unique(units, axis=0)) > MAX_RESAMPLING_UNITS:
        units = np.array([units[start::MAX_RESAMPLING_UNITS].sum(axis=0) for start in range(MAX_RESAMPLING_UNITS)])
    if len(both) == 2:
        return paired_permutation_test(units[:, :2], units[:, 2:], metric_fn=scores_a[0].metric_from_totals)
    return multi_seed_test(units, len(scores_a), scores_a[0].metric_from_totals)
