"""Length statistics, and what each strategy would cost."""

from collections.abc import Iterable
from typing import Self, get_args

import numpy as np

from workflow_lib.batching.diagnosis import Suspects
from workflow_lib.batching.disk import DiskForecast
from workflow_lib.batching.placement import Topology, cost, place
from workflow_lib.batching.plan import Corpus, Plan, make_plan
from workflow_lib.batching.settings import BatchingSettings, Strategy
from workflow_lib.core.arrays import Array
from workflow_lib.core.settings import Frozen, Stored
from workflow_lib.shards.cache_reader import CacheReader

FORECAST_STEPS = 500
FORECAST_RANKS = (2, 8, 64)


class SplitLengths(Frozen):
    dataset: str
    split: str
    samples: int
    tokens: int
    min: int
    mean: float
    median: int
    p90: int
    p99: int
    max: int
    counts: dict[str, int]
    """Whatever the task had to split, cut, replace or leave out."""
    places: dict[str, list[str]]
    """For each count, the first thousand records."""
    histogram: dict[int, int]
    """Samples of each length."""

    @classmethod
    def of(cls, reader: CacheReader) -> Self:
        cache, lengths = reader.cache, reader.lengths()
        values, frequencies = np.unique(lengths, return_counts=True)
        median, p90, p99 = np.quantile(lengths, [0.5, 0.9, 0.99], method="inverted_cdf").tolist()
        return cls(
            dataset=cache.dataset,
            split=cache.split,
            samples=len(lengths),
            tokens=int(lengths.sum()),
            min=int(values[0]),
            mean=float(lengths.mean()),
            median=median,
            p90=p90,
            p99=p99,
            max=int(values[-1]),
            counts=cache.counts,
            places={what: cache.places(what) for what in cache.counts},
            histogram=dict(zip(values.tolist(), frequencies.tolist(), strict=True)),
        )


class Forecast(Frozen):
    padding: float
    """The share of one rank's computed tokens that are padding."""
    imbalance: dict[int, float]
    """By number of ranks: the slowest rank's work over the mean rank's."""


class Replay(Frozen):
    share: float
    """Of the run's samples."""
    token_share: float
    passes: float
    """How often the run sees each sample, on average."""
    unseen: int


class LengthAnalysis(Stored):
    cutoff_len: int
    strategy: Strategy
    steps: int
    splits: list[SplitLengths]
    strategies: dict[Strategy, Forecast]
    replay: dict[str, Replay]
    suspects: dict[str, Suspects]
    disk: DiskForecast
    warnings: list[str]


def forecast_strategies(corpus: Corpus, settings: BatchingSettings, seed: int) -> dict[Strategy, Forecast]:
    """By really placing the first epoch's steps, or an even selection of them."""
    variants = (
        settings.model_copy(update={"strategy": strategy, "drop_last": False}) for strategy in get_args(Strategy)
    )
    return {variant.strategy: _forecast(corpus, variant, seed) for variant in variants}


def _forecast(corpus: Corpus, settings: BatchingSettings, seed: int) -> Forecast:
    plan = make_plan(corpus, settings.step_rule, seed)
    steps = np.unique(np.linspace(1, plan.steps, FORECAST_STEPS).astype(int)).tolist()

    def computed(batches: Iterable[list[int]]) -> Array:
        lengths = [plan.lengths[batch] for batch in batches if batch]
        rows = lengths if settings.packed else [np.full(len(row), row.max()) for row in lengths]
        return np.concatenate([np.zeros(1, dtype=int), *rows])

    def imbalance(ranks: int) -> float:
        placed = (place(plan, step, Topology(ranks), settings) for step in steps)
        work = np.array([[cost(computed(batches)).sum() for batches in step] for step in placed])
        return float(work.max(axis=1).sum() / work.mean(axis=1).sum())

    real = sum(int(plan.lengths[plan.samples(step)].sum()) for step in steps)
    total = sum(int(computed(place(plan, step, Topology(1), settings)[0]).sum()) for step in steps)
    usable = [ranks for ranks in FORECAST_RANKS if ranks <= np.diff(plan.step_bounds).max()]
    return Forecast(padding=1 - real / total, imbalance={ranks: imbalance(ranks) for ranks in usable})


def forecast_replay(plan: Plan, sizes: dict[str, int]) -> dict[str, Replay]:
    visits, bounds = np.bincount(plan.order, minlength=len(plan.lengths)), np.cumsum(list(sizes.values()))[:-1]
    tokens = visits * plan.lengths
    return {
        name: Replay(
            share=seen.sum() / visits.sum(),
            token_share=own.sum() / tokens.sum(),
            passes=seen.mean(),
            unseen=int((seen == 0).sum()),
        )
        for name, seen, own in zip(sizes, np.split(visits, bounds), np.split(tokens, bounds), strict=True)
    }
