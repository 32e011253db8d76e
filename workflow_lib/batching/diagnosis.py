"""Why a loss might fall faster, or a score come out higher, than the model deserves."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from workflow_lib.core.settings import Frozen
from workflow_lib.shards.cache import INPUT_IDS, Array, CacheReader, Sample

PHRASE = 13
"""Tokens in a row that two texts rarely share by chance."""
EXAMINED_TOKENS = 20_000_000
"""Of each split. Beyond that, evenly spaced samples stand for it."""
COMMON_SHARE, COMMON_COUNT = 0.01, 5
"""A phrase is part of a template when both this share and this many of a dataset's samples have it."""

Targets = Callable[[Sample], Sequence[Array]]


class Suspects(Frozen):
    """Shares of one split's examined samples or tokens."""

    examined: int
    repeated: float | None = None
    """Training samples whose tokens equal an earlier one's, in this dataset or another."""
    templated: float | None = None
    """Trained tokens that lie in a phrase which many samples have."""
    overlap: float | None = None
    """Held-out samples most of whose phrases occur in the training data."""
    first: str | None = None
    """The place of the first repeated or overlapping sample."""


def diagnose(training: Sequence[CacheReader], held_out: Sequence[CacheReader], targets: Targets) -> list[Suspects]:
    """For each of the training splits, and then each held-out one. `targets` gives a sample's trained stretches."""
    found, known, phrases = [], set[int](), [np.empty(0, dtype=np.uint64)]
    for reader in training:
        repeats, trained, examined = [], [], 0
        for sample in _examined(reader):
            examined += 1
            stretches = targets(sample)
            if (content := _content(sample, stretches)) in known:
                repeats.append(sample.source)
                continue
            known.add(content)
            phrases += map(_phrases, stretches or [sample.fields[INPUT_IDS]])
            trained += [[_phrases(stretch) for stretch in stretches]] if stretches else []
        shares = {"repeated": len(repeats) / examined, "templated": _templated(trained)}
        found.append(Suspects(examined=examined, first=next(iter(repeats), None), **shares))
    seen = np.unique(np.concatenate(phrases))
    return found + [_overlap(reader, known, seen, targets) for reader in held_out]


def _examined(reader: CacheReader) -> Iterator[Sample]:
    stride = -(-int(reader.lengths().sum(dtype=np.int64)) // EXAMINED_TOKENS)
    chunk_stride = min(stride, len(reader.cache.chunks))  # passing over whole chunks spares reading them
    for chunk in reader.cache.chunks[::chunk_stride]:
        yield from reader.read_chunk(chunk)[:: -(-stride // chunk_stride)]


def _content(sample: Sample, stretches: Sequence[Array]) -> int:
    return hash(tuple(tuple(ids.tolist()) for ids in (sample.fields[INPUT_IDS], *stretches)))


def _phrases(ids: Array) -> Array:
    """A hash of each run of tokens. A text too short for one is a phrase by itself."""
    width = min(PHRASE, len(ids))
    factors = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, width + 1, dtype=np.uint64)
    return np.convolve(ids.astype(np.uint64) + 1, factors, mode="valid")


def _templated(samples: list[list[Array]]) -> float | None:
    if not samples:
        return None
    distinct, counts = np.unique(np.concatenate([np.unique(np.concatenate(s)) for s in samples]), return_counts=True)
    common = distinct[counts >= max(COMMON_COUNT, COMMON_SHARE * len(samples))]
    return float(_holds(common, np.concatenate([stretch for sample in samples for stretch in sample])).mean())


def _overlap(reader: CacheReader, known: set[int], seen: Array, targets: Targets) -> Suspects:
    places, examined = [], 0
    for sample in _examined(reader):
        examined += 1
        stretches = targets(sample)
        own = [_phrases(ids) for ids in stretches or [sample.fields[INPUT_IDS]] if len(ids) >= PHRASE]  # not "Yes."
        if _content(sample, stretches) in known or (own and _holds(seen, np.concatenate(own)).mean() > 0.5):
            places.append(sample.source)
    return Suspects(examined=examined, overlap=len(places) / examined, first=next(iter(places), None))


def _holds(ordered: Array, values: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(values), dtype=bool)
    return np.asarray(ordered[np.searchsorted(ordered, values) % len(ordered)] == values)
