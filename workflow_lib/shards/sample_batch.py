"""Gathers whole fields of a micro-batch straight from the cache, which is faster than building each `Sample`.

The cache holds tokenized samples, with a ragged array for each field, such as `input_ids`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workflow_lib.core.arrays import RaggedArray
from workflow_lib.shards.cache import CORPUS_SPANS_FIELD, ORIGIN_FIELD, CacheManifest, Sample, sample_key
from workflow_lib.shards.cache_reader import SampleRange


@dataclass
class LazySampleBatch(Sequence[Sample]):
    """A sequence of a micro-batch's samples, which builds the `Sample` objects only if they are asked for."""

    sample_indices: Sequence[int]
    """The index of each sample among all the run's training samples."""
    locations: list[tuple[SampleRange, int]]
    """For each sample, the run of consecutive cached samples that holds it, and its index there."""
    seed_and_step: tuple[int, int]
    """The run's seed and the step's number, which go into each sample's `rng_key`."""
    dtypes: Mapping[str, str]
    """The dtypes of the fields whose stored bytes can simply be concatenated."""

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)

    def keys(self) -> list[str]:
        """Returns each sample's `Sample.key`, its id among all datasets, without building the samples."""
        return [
            sample_key(samples.split_name, origins[bounds[index]] + samples.offsets.record, origins[bounds[index] + 1])
            for samples, index in self.locations
            for bounds, origins in [samples.columns[ORIGIN_FIELD]]
        ]

    @cached_property
    def _samples(self) -> list[Sample]:
        result = [samples[index] for samples, index in self.locations]
        for sample, sample_index in zip(result, self.sample_indices, strict=True):
            sample.rng_key = (*self.seed_and_step, sample_index)
        return result


def find_joinable_dtypes(caches: Sequence[CacheManifest]) -> dict[str, str]:
    """Returns the dtype of each field whose bytes `gather_field` can concatenate across these caches.

    Those are the integer fields with the same dtype in every cache, or none if a cache reads a raw corpus in place.
    """
    if not caches or any(CORPUS_SPANS_FIELD in cache.dtypes for cache in caches):
        return {}
    shared = set.intersection(*(set(cache.dtypes.items()) for cache in caches))
    return {field: dtype for field, dtype in shared if np.dtype(dtype).kind in "iu"}


def gather_field(samples: Sequence[Sample], field: str) -> RaggedArray:
    """Returns one field of all the samples: their values concatenated, and how many each sample has."""
    if isinstance(samples, LazySampleBatch) and field in samples.dtypes:
        pieces = [
            values[bounds[index] : bounds[index + 1]]
            for sample_range, index in samples.locations
            for bounds, values in [sample_range.columns[field]]
        ]
        return RaggedArray(tuple(map(len, pieces)), np.frombuffer(b"".join(pieces), samples.dtypes[field]))
    return RaggedArray.from_sequences([sample.fields[field] for sample in samples])


def gather_label_names(samples: Sequence[Sample], field: str) -> list[str]:
    """Returns each sample's label, from its id in `field` and the labels of its cache. A negative id gives ""."""
    if isinstance(samples, LazySampleBatch):
        return [
            sample_range.cache.labels[label] if (label := values[bounds[index]]) >= 0 else ""
            for sample_range, index in samples.locations
            for bounds, values in [sample_range.columns[field]]
        ]
    return [sample.cache.labels[label] if (label := sample.fields[field].item(0)) >= 0 else "" for sample in samples]
