"""Length statistics, and what each strategy would cost."""

from collections.abc import Iterable
from typing import Self, get_args

import numpy as np

from workflow_lib.batching.diagnostics import DataDiagnostics
from workflow_lib.batching.disk import DiskUsageEstimate
from workflow_lib.batching.placement import Topology, assign_microbatches, estimate_cost
from workflow_lib.batching.plan import CorpusIndex, Plan, make_plan
from workflow_lib.batching.settings import BatchingSettings, BatchingStrategy
from workflow_lib.core.arrays import Array
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.shards.cache_reader import CacheReader

MAX_SIMULATED_STEPS = 500
SIMULATED_WORLD_SIZES = (2, 8, 64)


class SplitLengthStats(FrozenModel):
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
    def from_reader(cls, reader: CacheReader) -> Self:
        cache, lengths = reader.cache, reader.read_lengths()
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
            places={what: cache.locations(what) for what in cache.counts},
            histogram=dict(zip(values.tolist(), frequencies.tolist(), strict=True)),
        )


class StrategyEstimate(FrozenModel):
    padding: float
    """The share of one rank's computed tokens that are padding."""
    imbalance: dict[int, float]
    """By number of ranks: the slowest rank's work over the mean rank's."""


class DatasetExposure(FrozenModel):
    share: float
    """Of the run's samples."""
    token_share: float
    passes: float
    """How often the run sees each sample, on average."""
    unseen: int


class LengthAnalysis(VersionedModel):
    cutoff_len: int
    strategy: BatchingStrategy
    steps: int
    splits: list[SplitLengthStats]
    strategies: dict[BatchingStrategy, StrategyEstimate]
    replay: dict[str, DatasetExposure]
    suspects: dict[str, DataDiagnostics]
    disk: DiskUsageEstimate
    warnings: list[str]


def estimate_strategies(
    corpus: CorpusIndex, settings: BatchingSettings, seed: int
) -> dict[BatchingStrategy, StrategyEstimate]:
    """By really placing the first epoch's steps, or an even selection of them."""
    variants = (
        settings.model_copy(update={"strategy": strategy, "drop_last": False})
        for strategy in get_args(BatchingStrategy)
    )
    return {variant.strategy: _estimate_strategy(corpus, variant, seed) for variant in variants}


def _estimate_strategy(corpus: CorpusIndex, settings: BatchingSettings, seed: int) -> StrategyEstimate:
    plan = make_plan(corpus, settings.global_batch_spec, seed)
    steps = np.unique(np.linspace(1, plan.num_steps, MAX_SIMULATED_STEPS).astype(int)).tolist()

    def computed(batches: Iterable[list[int]]) -> Array:
        lengths = [plan.lengths[batch] for batch in batches if batch]
        rows = lengths if settings.packed else [np.full(len(row), row.max()) for row in lengths]
        return np.concatenate([np.zeros(1, dtype=int), *rows])

    def imbalance(ranks: int) -> float:
        placed = (assign_microbatches(plan, step, Topology(ranks), settings) for step in steps)
        work = np.array([[estimate_cost(computed(batches)).sum() for batches in step] for step in placed])
        return float(work.max(axis=1).sum() / work.mean(axis=1).sum())

    real = sum(int(plan.lengths[plan.step_samples(step)].sum()) for step in steps)
    total = sum(int(computed(assign_microbatches(plan, step, Topology(1), settings)[0]).sum()) for step in steps)
    usable = [ranks for ranks in SIMULATED_WORLD_SIZES if ranks <= np.diff(plan.step_bounds).max()]
    return StrategyEstimate(padding=1 - real / total, imbalance={ranks: imbalance(ranks) for ranks in usable})


def compute_exposure(plan: Plan, dataset_sizes: dict[str, int]) -> dict[str, DatasetExposure]:
    visits, bounds = np.bincount(plan.order, minlength=len(plan.lengths)), np.cumsum(list(dataset_sizes.values()))[:-1]
    tokens = visits * plan.lengths
    return {
        name: DatasetExposure(
            share=seen.sum() / visits.sum(),
            token_share=own.sum() / tokens.sum(),
            passes=seen.mean(),
            unseen=int((seen == 0).sum()),
        )
        for name, seen, own in zip(dataset_sizes, np.split(visits, bounds), np.split(tokens, bounds), strict=True)
    }
