"""Finds repeated, templated and leaked text, which make a loss fall faster or a score higher than it should."""

import math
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
"""The length in tokens of the n-grams that are compared: enough that two texts rarely share one by chance."""
MAX_EXAMINED_TOKENS = 20_000_000
"""A split with more tokens than this is represented by evenly spaced samples."""
TEMPLATE_MIN_FRACTION, TEMPLATE_MIN_COUNT = 0.01, 5
"""An n-gram belongs to a template if at least this fraction, and this many, of a dataset's samples have it."""

NEAR_DUPLICATE_THRESHOLD = 0.8
"""A sample counts as a repeat if more than this fraction of its n-grams occurred in earlier samples."""
_HASH_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, NGRAM_SIZE + 1, dtype=np.uint64)

TargetSpansFn = Callable[[Sample], Sequence[Array]]
"""Returns each run of a sample's token ids that the model learns to produce, or none if the task predicts no text."""


class DataDiagnostics(FrozenModel):
    """Says how much of one split is repeated, templated or leaked, as fractions of its `examined` samples or tokens."""

    examined: int
    """The number of samples that were examined, which for a large split are only some of them."""
    repeated: float | None = None
    """The fraction of samples that equal or nearly equal an earlier one in any training split. None if held out."""
    templated: float | None = None
    """The fraction of the n-grams in the loss's target tokens that many samples share, with repeated samples left out.

    It is None for a held-out split, and for a task that predicts no text, such as classification.
    """
    overlap: float | None = None
    """The fraction of samples found in the training data, whole or in most of their n-grams. None unless held out."""
    first: str | None = None
    """The location in the raw files of the first repeated or overlapping sample, or None if there is none."""


class _SampleHashes(NamedTuple):
    source: str
    content_hash: int
    ngrams: Array
    """The hashes of the n-grams in the sample's target spans, or in its input if it has no such spans."""


def compute_diagnostics(
    training: Sequence[CacheReader], held_out: Sequence[CacheReader], get_target_spans: TargetSpansFn
) -> list[DataDiagnostics]:
    """Returns the diagnostics of each training split, followed by those of each held-out split."""
    splits = [[_hash_sample(sample, get_target_spans) for sample in _subsample(reader)] for reader in training]
    samples = [sample for split in splits for sample in split]
    owners = np.repeat(np.arange(len(samples)), [len(sample.ngrams) for sample in samples])
    train_ngrams, first_seen = np.unique(np.concatenate([sample.ngrams for sample in samples]), return_index=True)
    first_owner = owners[first_seen]
    index_by_hash: dict[int, int] = {}
    results, indices = [], count()
    for reader, split in zip(training, splits, strict=True):
        repeats, originals = list[str](), list[Array]()
        for sample, index in zip(split, indices, strict=False):
            is_copy = index_by_hash.setdefault(sample.content_hash, index) != index
            is_earlier = first_owner[np.searchsorted(train_ngrams, sample.ngrams)] < index
            if is_copy or is_earlier.sum() > NEAR_DUPLICATE_THRESHOLD * len(is_earlier):
                repeats.append(sample.source)
            else:
                originals.append(sample.ngrams)
        templated = _templated_fraction(originals) if get_target_spans(next(iter(reader))) else None
        repeated, first = len(repeats) / len(split), next(iter(repeats), None)
        results.append(DataDiagnostics(examined=len(split), repeated=repeated, templated=templated, first=first))

    def is_leaked(sample: _SampleHashes) -> bool:
        num_shared = int(_isin_sorted(train_ngrams, sample.ngrams).sum())
        return sample.content_hash in index_by_hash or 2 * num_shared > len(sample.ngrams)

    for reader in held_out:
        split = [_hash_sample(sample, get_target_spans) for sample in _subsample(reader)]
        leaks = [sample.source for sample in split if is_leaked(sample)]
        overlap, first = len(leaks) / len(split), next(iter(leaks), None)
        results.append(DataDiagnostics(examined=len(split), overlap=overlap, first=first))
    return results


def _subsample(reader: CacheReader) -> Iterator[Sample]:
    """Yields evenly spaced samples, with about `MAX_EXAMINED_TOKENS` tokens at most."""
    stride = math.ceil(int(reader.read_lengths().sum(dtype=np.int64)) / MAX_EXAMINED_TOKENS)
    chunk_stride = min(stride, len(reader.cache.chunks))  # skipping whole chunks spares reading them
    for chunk in reader.cache.chunks[::chunk_stride]:
        yield from reader.read_chunk(chunk)[:: math.ceil(stride / chunk_stride)]


def _hash_sample(sample: Sample, get_target_spans: TargetSpansFn) -> _SampleHashes:
    """Hashes a sample's content and its n-grams. A span that is shorter than an n-gram, such as "Yes.", has none."""
    ids, spans, empty = sample.fields[INPUT_IDS], get_target_spans(sample), np.empty(0, dtype=np.uint64)
    if sample.media:  # many images rightly share a caption
        return _SampleHashes(sample.source, hash((ids.tobytes(), sample.fields[MEDIA_DIGESTS_FIELD].tobytes())), empty)
    long_spans = (span.astype(np.uint64) + 1 for span in spans or [ids] if len(span) >= NGRAM_SIZE)
    ngrams = np.concatenate([empty, *(np.convolve(span, _HASH_MULTIPLIERS, mode="valid") for span in long_spans)])
    return _SampleHashes(sample.source, hash(tuple(tuple(span.tolist()) for span in (ids, *spans))), ngrams)


def _templated_fraction(sample_ngrams: list[Array]) -> float:
    if not sum(map(len, sample_ngrams)):
        return 0.0
    distinct, counts = np.unique(np.concatenate(list(map(np.unique, sample_ngrams))), return_counts=True)
    common = distinct[counts >= max(TEMPLATE_MIN_COUNT, TEMPLATE_MIN_FRACTION * len(sample_ngrams))]
    return float(_isin_sorted(common, np.concatenate(sample_ngrams)).mean())


def _isin_sorted(ordered: Array, values: Array) -> Array:
    """Returns `np.isin(values, ordered)`, without sorting `ordered` again on every call."""
    if not len(ordered):
        return np.zeros(len(values), dtype=bool)
    return np.asarray(ordered[np.searchsorted(ordered, values) % len(ordered)] == values)
