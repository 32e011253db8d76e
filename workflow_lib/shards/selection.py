"""A micro-batch's samples, left where they lie: taking whole fields is faster than making each `Sample`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workflow_lib.core.arrays import Ragged
from workflow_lib.shards.cache import ORIGIN, PLACES, Cache, Sample, sample_key
from workflow_lib.shards.cache_reader import SampleRange


@dataclass
class Selection(Sequence[Sample]):
    numbers: Sequence[int]
    """In the plan."""
    places: list[tuple[SampleRange, int]]
    visit: tuple[int, int]
    """The seed and the step."""
    dtypes: Mapping[str, str]
    """Of the fields whose stored bytes can simply be joined."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)

    def keys(self) -> list[str]:
        return [
            sample_key(samples.split, origins[start := bounds[index]], origins[start + 1])
            for samples, index in self.places
            for bounds, origins in [samples.columns[ORIGIN]]
        ]

    @cached_property
    def _samples(self) -> list[Sample]:
        made = [samples[index] for samples, index in self.places]
        for sample, number in zip(made, self.numbers, strict=True):
            sample.draw = (*self.visit, number)
        return made


def joinable(caches: Sequence[Cache]) -> dict[str, str]:
    """The integer fields that all of them store alike, and whole."""
    if not caches or any(PLACES in cache.dtypes for cache in caches):
        return {}
    shared = set.intersection(*(set(cache.dtypes.items()) for cache in caches))
    return {field: dtype for field, dtype in shared if np.dtype(dtype).kind in "iu"}


def column(samples: Sequence[Sample], field: str) -> Ragged:
    """One field of all the samples."""
    if isinstance(samples, Selection) and field in samples.dtypes:
        pieces = [
            values[bounds[index] : bounds[index + 1]]
            for each, index in samples.places
            for bounds, values in [each.columns[field]]
        ]
        return Ragged(tuple(map(len, pieces)), np.frombuffer(b"".join(pieces), samples.dtypes[field]))
    return Ragged.of([sample.fields[field] for sample in samples])


def labels(samples: Sequence[Sample], field: str) -> list[str]:
    """What each sample's one number in this field means in its own cache. Empty where it has no label."""
    if isinstance(samples, Selection):
        return [
            each.cache.labels[number] if (number := values[bounds[index]]) >= 0 else ""
            for each, index in samples.places
            for bounds, values in [each.columns[field]]
        ]
    return [each.cache.labels[number] if (number := each.fields[field].item(0)) >= 0 else "" for each in samples]
