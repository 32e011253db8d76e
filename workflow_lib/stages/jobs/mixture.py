"""Describes the data that a run trains on, for the jobs that analyse, plan, predict and score the run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from workflow_lib.batching.folds import assign_folds
from workflow_lib.batching.mixing import MixtureEntry, compute_nonzero_quotas, compute_subset_sizes
from workflow_lib.batching.plan import CorpusIndex
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.records import Record
from workflow_lib.core.settings import FrozenModel
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.tokens import EncodingSpec


class DataMixture(FrozenModel):
    """Describes a run's training data: the train splits, how they are mixed, and how they are tokenized."""

    splits: list[DatasetSplit]
    """The train split of each dataset. It is empty if the run trains no step."""
    portions: dict[str, MixtureEntry]
    """The run's `data.datasets`: the weight or proportion, and the sample limit, of each dataset or group of them."""
    encoding: EncodingSpec
    """The tokenizer, task settings and `cutoff_len` that select the token caches, those of held-out splits too."""
    folds: int | None = None
    """The number of folds of a cross-validation."""
    fold: int | None = None
    """The fold that is not trained on, from 1."""

    @classmethod
    def for_run(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Returns a run's mixture, which has no splits and no portions if the run trains no step."""
        settings = snapshot.config.runs[run]
        splits = [DatasetSplit.from_snapshot(snapshot, name, TRAIN_SPLIT) for name in settings.datasets_trained_on]
        portions = settings.data.datasets if splits else {}
        encoding, fold = EncodingSpec.for_run(snapshot.config, run), settings.data.fold
        return cls(splits=splits, portions=portions, encoding=encoding, folds=fold and settings.data.folds, fold=fold)

    def assign_folds(self, layout: ResultsLayout) -> dict[str, dict[int, int]]:
        """Returns the fold of each record that has samples, by its dataset and index, in the records' order."""
        assert self.folds

        def read_encoded(split: DatasetSplit) -> Iterator[Record]:
            encoded = set(self.encoding.open_reader(layout, split).read_record_indices().tolist())
            return (record for record in read_split(split.shard_dir(layout)) if record.index in encoded)

        records = {split.dataset: read_encoded(split) for split in self.splits}
        folds = assign_folds(records, self.folds, self.encoding.task.reads_neighbours)
        return {dataset: dict(sorted(assigned.items())) for dataset, assigned in folds.items()}

    def build_corpus(self, readers: Sequence[CacheReader], layout: ResultsLayout) -> CorpusIndex:
        """Returns the index of all training samples, and how many each dataset gives to an epoch.

        `readers` has one for each split.
        """
        whole = {split.dataset: reader.cache.num_samples for split, reader in zip(self.splits, readers, strict=True)}
        sizes, usable = whole, None
        if self.fold:
            pairs = zip(self.assign_folds(layout).values(), readers, strict=True)
            folds = ([assigned[index] for index in reader.read_record_indices().tolist()] for assigned, reader in pairs)
            usable = [np.flatnonzero(np.not_equal(by_sample, self.fold)) for by_sample in folds]
            sizes = dict(zip(whole, map(len, usable), strict=True))
        quotas, subsets = compute_nonzero_quotas(self.portions, sizes), compute_subset_sizes(self.portions, sizes)
        samples_per_epoch = None if quotas == whole else list(quotas.values())
        return replace(CorpusIndex.from_readers(readers, samples_per_epoch, list(subsets.values())), usable=usable)
