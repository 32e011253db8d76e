"""Finds repeated, templated and leaked text, which make a loss fall faster or a score higher than it should."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array, concat_lazily
from workflow_lib.core.settings import FrozenModel
from workflow_lib.shards.cache import Sample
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
_SAMPLE_MASK = np.uint64(2**26 - 1)

TokensFn = Callable[[Sample], Array]
"""Returns a sample's token ids, without any that it borrows from other records."""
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


class _HashedSamples(NamedTuple):
    """Holds the hashes of the examined samples of one split."""

    sources: list[str]
    content_hashes: Array
    ngram_counts: Array
    keys: Array
    """A key for each n-gram in the samples' target spans, or in their inputs if they have no such spans.

    Its high bits are the n-gram's hash and its low bits the sample's number, so that a sort groups equal n-grams.
    """


def compute_diagnostics(
    training: Sequence[CacheReader],
    held_out: Sequence[CacheReader],
    get_tokens: TokensFn,
    get_target_spans: TargetSpansFn,
) -> list[DataDiagnostics]:
    """Returns the diagnostics of each training split, followed by those of each held-out split."""
    splits: list[_HashedSamples] = []
    for reader in training:
        splits.append(_hash_samples(reader, get_tokens, get_target_spans, sum(len(split.sources) for split in splits)))
    keys = np.concatenate([split.keys for split in splits]) if len(splits) > 1 else splits[0].keys
    keys.sort(kind="stable")  # which only merges the splits' sorted keys
    contents = np.concatenate([split.content_hashes for split in splits])
    is_repeat = np.ones(len(contents), dtype=bool)
    is_repeat[np.unique(contents, return_index=True)[1]] = False
    ngram_counts = np.concatenate([split.ngram_counts for split in splits])
    is_repeat |= _count_earlier_ngrams(keys, len(contents)) > NEAR_DUPLICATE_THRESHOLD * ngram_counts

    results, bounds = [], np.cumsum([len(split.sources) for split in splits])[:-1]
    for reader, split, repeats in zip(training, splits, np.split(is_repeat, bounds), strict=True):
        templated = None
        if get_target_spans(reader.open_chunk(0)[0]):
            templated = _templated_fraction(split.keys[~is_repeat[split.keys & _SAMPLE_MASK]], int((~repeats).sum()))
        results.append(DataDiagnostics(**_summarize(split, repeats), repeated=repeats.mean(), templated=templated))
    for reader in held_out:
        split = _hash_samples(reader, get_tokens, get_target_spans, 0)
        num_shared = np.bincount(_get_samples(split.keys[_has_ngrams(keys, split.keys)]), minlength=len(split.sources))
        leaks = np.isin(split.content_hashes, contents) | (2 * num_shared > split.ngram_counts)
        results.append(DataDiagnostics(**_summarize(split, leaks), overlap=leaks.mean()))
    return results


def _summarize(split: _HashedSamples, is_found: Array) -> dict[str, Any]:
    return {"examined": len(is_found), "first": split.sources[is_found.argmax()] if is_found.any() else None}


def _subsample(reader: CacheReader) -> Iterator[Sample]:
    """Yields evenly spaced samples, with about `MAX_EXAMINED_TOKENS` tokens at most."""
    stride = math.ceil(sum(int(lengths.sum()) for lengths in reader.iter_lengths()) / MAX_EXAMINED_TOKENS)
    chunk_stride = min(stride, len(reader.cache.chunks))  # skipping whole chunks spares reading them
    for chunk in reader.cache.chunks[::chunk_stride]:
        yield from reader.read_chunk(chunk)[:: math.ceil(stride / chunk_stride)]


def _hash_samples(
    reader: CacheReader, get_tokens: TokensFn, get_target_spans: TargetSpansFn, first_number: int
) -> _HashedSamples:
    """Hashes the samples' contents and n-grams. A span that is shorter than an n-gram, such as "Yes.", has none."""
    sources, contents, counts = [], [], []

    def iter_keys() -> Iterator[Array]:
        for number, sample in enumerate(_subsample(reader), first_number):
            ids, spans = get_tokens(sample), get_target_spans(sample)
            content = [sample.fields[MEDIA_DIGESTS_FIELD]] if sample.media else spans
            sources.append(sample.source)
            contents.append(hash(tuple(span.astype(np.int64).tobytes() for span in (ids, *content))))
            counts.append(0)
            for span in () if sample.media else spans or [ids]:  # many images rightly share a caption
                if len(span) >= NGRAM_SIZE:
                    ngrams = np.convolve(span.astype(np.uint64) + 1, _HASH_MULTIPLIERS, mode="valid")
                    counts[-1] += len(ngrams)
                    yield ngrams & ~_SAMPLE_MASK | np.uint64(number)

    (keys := concat_lazily(iter_keys(), np.uint64)).sort()
    return _HashedSamples(sources, np.array(contents), np.array(counts), keys)


def _get_samples(keys: Array) -> Array:
    return (keys & _SAMPLE_MASK).view(np.int64)


def _find_ngram_starts(keys: Array) -> Array:
    """Returns where each distinct n-gram starts in sorted keys."""
    return np.flatnonzero(np.append(True, (keys[1:] ^ keys[:-1]) > _SAMPLE_MASK)[: len(keys)])


def _count_earlier_ngrams(keys: Array, num_samples: int) -> Array:
    """Returns, for each sample, how many of its n-grams an earlier sample has."""
    starts = _find_ngram_starts(keys)
    is_later = keys != np.repeat(keys[starts], np.diff(starts, append=len(keys)))
    return np.bincount(_get_samples(keys[is_later]), minlength=num_samples)


def _templated_fraction(keys: Array, num_samples: int) -> float:
    if not len(keys):
        return 0.0
    starts = _find_ngram_starts(keys)
    num_holders = np.add.reduceat(np.append(True, keys[1:] != keys[:-1]), starts, dtype=np.int32)
    is_common = num_holders >= max(TEMPLATE_MIN_COUNT, TEMPLATE_MIN_FRACTION * num_samples)
    return float(np.diff(starts, append=len(keys))[is_common].sum() / len(keys))


def _has_ngrams(ordered: Array, keys: Array) -> Array:
    """Returns, for each of `keys`, whether any of the sorted keys `ordered` is of the same n-gram."""
    if not len(ordered):
        return np.zeros(len(keys), dtype=bool)
    return np.asarray((ordered[np.searchsorted(ordered, keys & ~_SAMPLE_MASK) % len(ordered)] ^ keys) <= _SAMPLE_MASK)
