"""A model's held-out scores, with what a paired test needs, so that it outlives the predictions and the data."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from workflow_lib.core.records import Record
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.scoring.resampling import Counts, SignificanceResult, multi_seed_test, paired_permutation_test

WITHOUT_LEAKS_SUFFIX = " without leaks"
"""Follows the name of a split."""
MAX_RESAMPLING_UNITS = 1000
"""More distinct ones than this are pooled in turn, which keeps a test valid and bounds its time."""


class RecordScore(NamedTuple):
    """A record's part in a task's main number, which is the sum of `value` over the sum of `weight`."""

    record: Record
    value: float
    weight: float


def sum_by_group(record_scores: Iterable[RecordScore]) -> list[tuple[float, float]]:
    """A group is one unit."""
    units: dict[str | int, tuple[float, float]] = {}
    for record, value, weight in record_scores:
        so_far = units.get(key := record.group or record.index, (0, 0))
        units[key] = (so_far[0] + value, so_far[1] + weight)
    return list(units.values())


class SplitScores(FrozenModel):
    headline: dict[str, float]
    lower_is_better: bool
    exponential: bool
    """Whether the main number is the exponential of its ratio, as perplexity is."""
    basis: str
    """A digest of the gold data and the measure. Only scores that share it can be compared."""
    units: list[tuple[float, float]]
    leaked: int = 0
    """How many of the split's records were among the training data."""

    @property
    def primary_metric(self) -> str:
        return next(iter(self.headline))

    @property
    def primary_value(self) -> float:
        return self.headline[self.primary_metric]

    def metric_from_totals(self, totals: Counts) -> Counts:
        ratio = totals[..., 0] / np.where(totals[..., 1], totals[..., 1], 1)
        return np.asarray(np.exp(np.minimum(ratio, 700)) if self.exponential else ratio)


class Scorecard(VersionedModel):
    format_version: int = 2
    run: str | None = None
    splits: dict[str, SplitScores]
    """By `dataset/split`. One with leaked records is followed by its scores without them, under `WITHOUT_LEAKS`."""
    warnings: list[str] = Field(default_factory=list)
    """What a reader of the scores must know."""
    gold: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """By `dataset/split`: the raw `files` and `shards` that were scored, and their dataset's `settings`."""
    files: dict[str, str] = Field(default_factory=dict)
    """The digests of the model's provenance, the predictions and the metrics, by their paths in the run's folder."""


def compare_scores(scores_a: Sequence[SplitScores], scores_b: Sequence[SplitScores]) -> SignificanceResult | None:
    """Each side has one score for each seed. None where they do not measure the same thing."""
    both = [*scores_a, *scores_b]
    if len({(scores.basis, len(scores.units)) for scores in both}) > 1 or not scores_a[0].units:
        return None
    units = np.hstack([scores.units for scores in both])
    if len(np.unique(units, axis=0)) > MAX_RESAMPLING_UNITS:
        units = np.array([units[start::MAX_RESAMPLING_UNITS].sum(axis=0) for start in range(MAX_RESAMPLING_UNITS)])
    if len(both) == 2:
        return paired_permutation_test(units[:, :2], units[:, 2:], metric_fn=scores_a[0].metric_from_totals)
    return multi_seed_test(units, len(scores_a), scores_a[0].metric_from_totals)
