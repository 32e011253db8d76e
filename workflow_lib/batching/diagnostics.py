"""Why a loss might fall faster, or a score come out higher, than the model deserves."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.settings import FrozenModel
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.chunks import MEDIA_DIGESTS_FIELD

NGRAM_SIZE = 13
"""Tokens in a row that two texts rarely share by chance."""
MAX_EXAMINED_TOKENS = 20_000_000
"""Of each split. Beyond that, evenly spaced samples stand for it."""
TEMPLATE_MIN_FRACTION, TEMPLATE_MIN_COUNT = 0.01, 5
"""A phrase is part of a template when both this share and this many of a dataset's samples have it."""

NEAR_DUPLICATE_THRESHOLD = 0.8
_HASH_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, NGRAM_SIZE + 1, dtype=np.uint64)

TargetSpansFn = Callable[[Sample], Sequence[Array]]


class DataDiagnostics(FrozenModel):
    """Shares of one split's examined samples or tokens."""

    examined: int
    repeated: float | None = None
    """Training samples that came earlier, whole or nearly phrase for phrase, in this dataset or another."""
    templated: float | None = None
    """Trained tokens that lie in a phrase which many samples have."""
    overlap: float | None = None
    """Held-out samples most of whose phrases occur in the training data."""
    first: str | None = None
    """The place of the first repeated or overlapping sample."""


class _SampleHashes(NamedTuple):
    source: str
    content_hash: int
    ngrams: Array
    """Of its trained stretches, or with none, of its input."""


def compute_diagnostics(
    training: Sequence[CacheReader], held_out: Sequence[CacheReader], get_target_spans: TargetSpansFn
) -> list[DataDiagnostics]:
    """For each of the training splits, and then each held-out one. `targets` gives a sample's trained stretches."""
    splits = [[_hash_sample(sample, get_target_spans) for sample in _subsample(reader)] for reader in training]
    samples = [sample for split in splits for sample in split]
    owners = np.repeat(np.arange(len(samples)), [len(sample.ngrams) for sample in samples])
    phrases, first_seen = np.unique(np.concatenate([sample.ngrams for sample in samples]), return_index=True)
    first_owner = owners[first_seen]
    known: dict[int, int] = {}
    found, numbers = [], count()
    for reader, split in zip(training, splits, strict=True):
        repeats, fresh = list[str](), list[Array]()
        for sample, number in zip(split, numbers, strict=False):
            earlier = first_owner[np.searchsorted(phrases, sample.ngrams)] < number
            if known.setdefault(
                sample.content_hash, number
            ) != number or earlier.sum() > NEAR_DUPLICATE_THRESHOLD * len(earlier):
                repeats.append(sample.source)
            else:
                fresh.append(sample.ngrams)
        templated = _templated_fraction(fresh) if get_target_spans(next(iter(reader))) else None
        shares = {"repeated": len(repeats) / len(split), "templated": templated}
        found.append(DataDiagnostics(examined=len(split), first=next(iter(repeats), None), **shares))
    for reader in held_out:
        split = [_hash_sample(sample, get_target_spans) for sample in _subsample(reader)]
        places = [
            s.source
            for s in split
            if s.content_hash in known or 2 * _isin_sorted(phrases, s.ngrams).sum() > len(s.ngrams)
        ]
        found.append(
            DataDiagnostics(examined=len(split), overlap=len(places) / len(split), first=next(iter(places), None))
        )
    return found


def _subsample(reader: CacheReader) -> Iterator[Sample]:
    stride = -(-int(reader.read_lengths().sum(dtype=np.int64)) // MAX_EXAMINED_TOKENS)
    chunk_stride = min(stride, len(reader.cache.chunks))  # passing over whole chunks spares reading them
    for chunk in reader.cache.chunks[::chunk_stride]:
        yield from reader.read_chunk(chunk)[:: -(-stride // chunk_stride)]


def _hash_sample(sample: Sample, targets: TargetSpansFn) -> _SampleHashes:
    """A stretch shorter than a phrase, such as "Yes.", has none."""
    ids, stretches = sample.fields[INPUT_IDS], targets(sample)
    if sample.media:  # many images rightly share a caption
        return _SampleHashes(
            sample.source, hash((ids.tobytes(), sample.fields[MEDIA_DIGESTS_FIELD].tobytes())), np.empty(0, np.uint64)
        )
    long = (stretch.astype(np.uint64) + 1 for stretch in stretches or [ids] if len(stretch) >= NGRAM_SIZE)
    phrases = [
        np.empty(0, dtype=np.uint64),
        *(np.convolve(stretch, _HASH_MULTIPLIERS, mode="valid") for stretch in long),
    ]
    return _SampleHashes(
        sample.source, hash(tuple(tuple(each.tolist()) for each in (ids, *stretches))), np.concatenate(phrases)
    )


def _templated_fraction(samples: list[Array]) -> float:
    if not sum(map(len, samples)):
        return 0.0
    distinct, counts = np.unique(np.concatenate(list(map(np.unique, samples))), return_counts=True)
    common = distinct[counts >= max(TEMPLATE_MIN_COUNT, TEMPLATE_MIN_FRACTION * len(samples))]
    return float(_isin_sorted(common, np.concatenate(samples)).mean())


def _isin_sorted(ordered: Array, values: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(values), dtype=bool)
    return np.asarray(ordered[np.searchsorted(ordered, values) % len(ordered)] == values)
