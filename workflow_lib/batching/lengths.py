"""Computes what `analyze` reports: sample lengths, the cost of each batching strategy, and each dataset's share."""

from collections import Counter
from collections.abc import Iterable
from typing import Self, get_args

import numpy as np

from workflow_lib.batching.diagnostics import DataDiagnostics
from workflow_lib.batching.disk import DiskUsageEstimate
from workflow_lib.batching.placement import Topology, assign_microbatches, estimate_cost
from workflow_lib.batching.plan import CorpusIndex, Plan, make_plan
from workflow_lib.batching.settings import BatchingSettings, BatchingStrategy
from workflow_lib.core.arrays import Array
from workflow_lib.core.mapped_arrays import gather, iter_parts
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.shards.cache_reader import CacheReader

MAX_SIMULATED_STEPS = 500
"""The most steps, evenly spaced over the first epoch, from which a strategy's cost is estimated."""
MAX_SIMULATED_SAMPLES, MIN_SIMULATED_STEPS = 100_000, 10
"""Where steps are large, fewer of them are simulated."""
MAX_COMPARED_SAMPLES = 10_000_000
"""The most samples that are planned again for each strategy."""
SIMULATED_WORLD_SIZES = (2, 8, 64)
"""The numbers of ranks for which the imbalance is estimated."""


class SplitLengthStats(FrozenModel):
    """Holds the statistics of the sample lengths in one split, in tokens."""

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
    """How many times the task had to split, truncate, replace or leave out something, by a description of each."""
    places: dict[str, list[str]]
    """Maps each key of `counts` to the raw `file:line` of the first thousand records that it counted."""
    histogram: dict[int, int]
    """The number of samples of each length."""

    @classmethod
    def from_reader(cls, reader: CacheReader) -> Self:
        """Computes the statistics of a tokenized split. A percentile is the least length that covers that share."""
        cache, histogram = reader.cache, Counter[int]()
        for chunk in reader.iter_lengths():
            histogram.update(dict(zip(*(array.tolist() for array in np.unique_counts(chunk)), strict=True)))
        lengths, counts = np.array(sorted(histogram.items())).T
        samples, tokens = int(counts.sum()), int(lengths @ counts)
        median, p90, p99 = lengths[counts.cumsum().searchsorted(np.array([0.5, 0.9, 0.99]) * samples)].tolist()
        return cls(
            dataset=cache.dataset,
            split=cache.split,
            samples=samples,
            tokens=tokens,
            min=min(histogram),
            mean=tokens / samples,
            median=median,
            p90=p90,
            p99=p99,
            max=max(histogram),
            counts=cache.counts,
            places={name: cache.locations(name) for name in cache.counts},
            histogram=dict(sorted(histogram.items())),
        )


class StrategyEstimate(FrozenModel):
    """Holds the estimated waste of one batching strategy."""

    padding: float
    """The fraction of the computed tokens that are padding, on a single rank."""
    imbalance: dict[int, float]
    """The slowest rank's work divided by the mean rank's, by the number of ranks. 1 is a perfect balance.

    A number of ranks is left out if no step has that many samples.
    """


class DatasetExposure(FrozenModel):
    """Says how much a run trains on one dataset."""

    share: float
    """The dataset's fraction of all the samples that the run trains on."""
    token_share: float
    """The dataset's fraction of all the tokens that the run trains on."""
    passes: float
    """How many times the whole run sees a sample, averaged over all the dataset's samples, unseen ones included."""
    unseen: int
    """The number of samples that the run never sees."""


class LengthAnalysis(VersionedModel):
    """The stored result of the `analyze` stage for one run."""

    cutoff_len: int
    """The most tokens that a sample may have."""
    strategy: BatchingStrategy
    """The batching strategy that the run is configured with."""
    steps: int
    """The number of optimizer steps in the run. If it does not train, this is 0 and the dicts below are empty."""
    splits: list[SplitLengthStats]
    """The lengths of each training split, and then of each held-out split."""
    strategies: dict[BatchingStrategy, StrategyEstimate]
    """What every strategy would waste on this data, for comparison with the configured one."""
    replay: dict[str, DatasetExposure]
    """How much the run trains on each dataset, by the dataset's name."""
    suspects: dict[str, DataDiagnostics]
    """How much of each split is repeated, templated or leaked, by `dataset/split`."""
    disk: DiskUsageEstimate
    warnings: list[str]
    """Sentences for the user on problems such as truncation, heavy padding, oversampling and leaks."""


def limit_corpus(corpus: CorpusIndex, plan: Plan) -> CorpusIndex:
    """Returns the corpus or, if it is very large, the samples that `plan` starts with, which are a random draw."""
    if len(corpus.lengths) <= MAX_COMPARED_SAMPLES:
        return corpus
    lengths = gather(plan.lengths, plan.order[:MAX_COMPARED_SAMPLES])
    return CorpusIndex([[len(lengths)]], lengths, target_counts=lengths)


def estimate_strategies(
    corpus: CorpusIndex, settings: BatchingSettings, seed: int
) -> dict[BatchingStrategy, StrategyEstimate]:
    """Estimates each strategy's padding and imbalance, by forming the real micro-batches of first-epoch steps."""
    updates = ({"strategy": strategy, "drop_last": False} for strategy in get_args(BatchingStrategy))
    variants = (settings.model_copy(update=update) for update in updates)
    return {variant.strategy: estimate_strategy(corpus, variant, seed) for variant in variants}


def estimate_strategy(corpus: CorpusIndex, settings: BatchingSettings, seed: int) -> StrategyEstimate:
    """Estimates the padding and imbalance of the one strategy that `settings` has."""
    plan = make_plan(corpus, settings.global_batch_spec, seed)
    count = np.clip(MAX_SIMULATED_SAMPLES * plan.num_steps // len(plan.order), MIN_SIMULATED_STEPS, MAX_SIMULATED_STEPS)
    steps = np.unique(np.linspace(1, plan.num_steps, count).astype(int)).tolist()

    def padded_lengths(batches: Iterable[list[int]]) -> Array:
        lengths = [plan.lengths[batch] for batch in batches if batch]
        rows = lengths if settings.packed else [np.full(len(row), row.max()) for row in lengths]
        return np.concatenate([np.zeros(1, dtype=int), *rows])

    def imbalance(ranks: int) -> float:
        assigned = (assign_microbatches(plan, step, Topology(ranks), settings) for step in steps)
        work = np.array([[estimate_cost(padded_lengths(batches)).sum() for batches in step] for step in assigned])
        return float(work.max(axis=1).sum() / work.mean(axis=1).sum())

    unpadded = sum(int(plan.lengths[plan.step_samples(step)].sum()) for step in steps)
    total = sum(int(padded_lengths(assign_microbatches(plan, step, Topology(1), settings)[0]).sum()) for step in steps)
    world_sizes = [ranks for ranks in SIMULATED_WORLD_SIZES if ranks <= np.diff(plan.step_bounds).max()]
    return StrategyEstimate(padding=1 - unpadded / total, imbalance={ranks: imbalance(ranks) for ranks in world_sizes})


def compute_exposure(plan: Plan, dataset_sizes: dict[str, int]) -> dict[str, DatasetExposure]:
    """Returns how much a run trains on each dataset, given its `plan`, which lists the samples of all its steps.

    `dataset_sizes` must be in the plan's order of datasets.
    """
    is_seen, sizes = np.zeros(len(plan.lengths), dtype=bool), list(dataset_sizes.values())
    for part in iter_parts(plan.order):
        is_seen[part] = True
    consumed, exposure = plan.count_consumed(plan.num_steps, sizes), {}
    all_samples, all_tokens = map(sum, zip(*consumed, strict=True))
    by_dataset = zip(dataset_sizes, consumed, np.split(is_seen, np.cumsum(sizes)[:-1]), strict=True)
    for name, (samples, tokens), seen in by_dataset:
        shares = {"share": samples / all_samples, "token_share": tokens / all_tokens}
        exposure[name] = DatasetExposure(**shares, passes=samples / len(seen), unseen=len(seen) - int(seen.sum()))
    return exposure
