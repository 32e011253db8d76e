"""Measures what a split's entities require of a head: how wide they are, and whether they overlap.

A head is the output layer that finds the entities. A window is the part of a long record that goes into one sample.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, ORIGIN_FIELD, CacheChunk, SampleOrigin
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.ner import DecodeType
from workflow_lib.tasks.ner.encode import SPANS, UNKNOWN_ID, WORD_STARTS


class EntityStats:
    """Statistics of the entities in an encoded split, each entity counted once. It reads a chunk at a time."""

    def __init__(self, data: CacheReader) -> None:
        self._data = data

    @property
    def max_width(self) -> int:
        """The number of words in the longest entity, and at least 1."""
        return max((int((chunk.end - chunk.start).max(initial=1)) for chunk in self._iter_chunks()), default=1)

    @property
    def has_overlaps(self) -> bool:
        """Whether any two entities share a word."""
        return any(chunk.mask_overlaps(within_type=False).any() for chunk in self._iter_chunks())

    def describe_unrepresentable(self, decode_type: DecodeType) -> str | None:
        """Returns a message on the entities that a head can never predict, or None if there are none.

        The message has their number, the location of the first, and the fix.
        """
        first, num_lost, total = None, 0, 0
        for chunk in self._iter_chunks():
            lost = chunk.mask_overruns() if decode_type == "biaffine" else chunk.mask_overlaps(decode_type == "span")
            first = first or (chunk.locate(int(lost.argmax())) if lost.any() else None)
            num_lost, total = num_lost + int(lost.sum()), total + len(lost)
        why = "overlap another of their type" if decode_type == "span" else "overlap another"
        fix = "Use `decode_type: biaffine`"
        if decode_type == "biaffine":
            why, fix = "run on beyond their window", "Raise batching.cutoff_len or task.window_context"
        return first and (
            f"{first}: {num_lost:,} of the {total:,} entities in {self._data.cache.name} {why}, the first here. "
            f"The `{decode_type}` head cannot represent those entities. {fix}."
        )

    def _iter_chunks(self) -> Iterator["_ChunkEntities"]:
        return (_ChunkEntities(self._data, chunk) for chunk in self._data.cache.chunks)


class _ChunkEntities:
    """Holds the entities of one chunk, as arrays with an element for each entity."""

    def __init__(self, data: CacheReader, chunk: CacheChunk) -> None:
        self._read, self._sources = partial(data.read_ragged, chunk), data.cache.sources
        bounds, values = self._read(SPANS)
        spans, counts = values.reshape(-1, 3), np.diff(bounds) // 3
        # An entity that crosses windows is listed again in the later window.
        starts_here = (spans[:, 1] >= 0) & (spans[:, 0] != UNKNOWN_ID)
        self._sample_index = np.repeat(np.arange(len(counts)), counts)[starts_here]
        self._label, self.start, self.end = spans[starts_here].T

    def locate(self, entity: int) -> str:
        origins = self._read(ORIGIN_FIELD)[1].reshape(-1, len(SampleOrigin._fields))
        origin = SampleOrigin(*origins[self._sample_index[entity]].tolist())
        return f"{self._sources[origin.file].name}:{origin.line}"

    def mask_overruns(self) -> Array:
        """Returns whether each entity ends after the last word of its window."""
        return np.asarray(self.end > np.diff(self._read(WORD_STARTS)[0])[self._sample_index])

    def mask_overlaps(self, within_type: bool) -> Array:
        """Returns whether each entity starts inside an earlier one, with the chunk's words laid end to end."""
        num_words = self._read(NUM_TARGETS_FIELD)[1].astype(np.int64)
        shift = (np.cumsum(num_words) - num_words)[self._sample_index]
        if within_type:  # each type gets its own copy of the words
            shift += self._label * num_words.sum()
        start, end = self.start + shift, self.end + shift
        order = np.lexsort((-end, start))
        inside = np.zeros(len(order), dtype=bool)
        inside[order[1:]] = start[order[1:]] < np.maximum.accumulate(end[order])[:-1]
        return inside
