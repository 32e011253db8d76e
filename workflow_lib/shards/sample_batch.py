"""A micro-batch's samples, left where they lie: taking whole fields is faster than making each `Sample`."""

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
    sample_indices: Sequence[int]
    """In the plan."""
    locations: list[tuple[SampleRange, int]]
    seed_and_step: tuple[int, int]
    """The seed and the step."""
    dtypes: Mapping[str, str]
    """Of the fields whose stored bytes can simply be joined."""

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)

    def keys(self) -> list[str]:
        return [
            sample_key(samples.split_name, origins[start := bounds[index]], origins[start + 1])
            for samples, index in self.locations
            for bounds, origins in [samples.columns[ORIGIN_FIELD]]
        ]

    @cached_property
    def _samples(self) -> list[Sample]:
        made = [samples[index] for samples, index in self.locations]
        for sample, number in zip(made, self.sample_indices, strict=True):
            sample.rng_key = (*self.seed_and_step, number)
        return made


def find_joinable_dtypes(caches: Sequence[CacheManifest]) -> dict[str, str]:
    """The integer fields that all of them store alike, and whole."""
    if not caches or any(CORPUS_SPANS_FIELD in cache.dtypes for cache in caches):
        return {}
    shared = set.intersection(*(set(cache.dtypes.items()) for cache in caches))
    return {field: dtype for field, dtype in shared if np.dtype(dtype).kind in "iu"}


def gather_field(samples: Sequence[Sample], field: str) -> RaggedArray:
    """One field of all the samples."""
    if isinstance(samples, LazySampleBatch) and field in samples.dtypes:
        pieces = [
            values[bounds[index] : bounds[index + 1]]
            for each, index in samples.locations
            for bounds, values in [each.columns[field]]
        ]
        return RaggedArray(tuple(map(len, pieces)), np.frombuffer(b"".join(pieces), samples.dtypes[field]))
    return RaggedArray.from_sequences([sample.fields[field] for sample in samples])


def gather_label_names(samples: Sequence[Sample], field: str) -> list[str]:
    """What each sample's one number in this field means in its own cache. Empty where it has no label."""
    if isinstance(samples, LazySampleBatch):
        return [
            each.cache.labels[number] if (number := values[bounds[index]]) >= 0 else ""
            for each, index in samples.locations
            for bounds, values in [each.columns[field]]
        ]
    return [each.cache.labels[number] if (number := each.fields[field].item(0)) >= 0 else "" for each in samples]
