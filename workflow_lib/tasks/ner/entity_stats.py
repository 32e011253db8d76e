"""Measures what a split's entities require of a head: how wide they are, and whether they overlap.

A head is the output layer that finds the entities. A window is the part of a long record that goes into one sample.
"""

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, ORIGIN_FIELD, SampleOrigin
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.ner import DecodeType
from workflow_lib.tasks.ner.encode import SPANS, UNKNOWN_ID, WORD_STARTS


class EntityStats:
    """Statistics of the entities in an encoded split, each entity counted once."""

    def __init__(self, data: CacheReader) -> None:
        self._data = data
        spans, counts = data.read_values(SPANS).reshape(-1, 3), data.read_lengths(SPANS) // 3
        # An entity that crosses windows is listed again in the later window.
        starts_here = (spans[:, 1] >= 0) & (spans[:, 0] != UNKNOWN_ID)
        self._sample_index = np.repeat(np.arange(len(counts)), counts)[starts_here]
        self._label, self._start, self._end = spans[starts_here].T

    @property
    def max_width(self) -> int:
        """The number of words in the longest entity, and at least 1."""
        return int((self._end - self._start).max(initial=1))

    @property
    def has_overlaps(self) -> bool:
        """Whether any two entities share a word."""
        return bool(self._overlap_mask(within_type=False).any())

    def describe_unrepresentable(self, decode_type: DecodeType) -> str | None:
        """Returns a message on the entities that a head can never predict, or None if there are none.

        The message has their number, the location of the first, and the fix.
        """
        if decode_type == "biaffine":
            lost = self._end > self._data.read_lengths(WORD_STARTS)[self._sample_index]
            why, fix = "run on beyond their window", "Raise batching.cutoff_len or task.window_context"
        else:
            lost = self._overlap_mask(within_type=decode_type == "span")
            why = "overlap another of their type" if decode_type == "span" else "overlap another"
            fix = "Use `decode_type: biaffine`"
        if not lost.any():
            return None
        cache = self._data.cache
        origins = self._data.read_values(ORIGIN_FIELD).reshape(-1, len(SampleOrigin._fields))
        first = SampleOrigin(*origins[self._sample_index[lost][0]].tolist())
        return (
            f"{cache.sources[first.file].name}:{first.line}: {lost.sum():,} of the {len(lost):,} entities in "
            f"{cache.name} {why}, the first here. The `{decode_type}` head cannot represent those entities. {fix}."
        )

    def _overlap_mask(self, within_type: bool) -> Array:
        """Returns whether each entity starts inside an earlier one, with the split's words laid end to end."""
        num_words = self._data.read_values(NUM_TARGETS_FIELD).astype(np.int64)
        shift = (np.cumsum(num_words) - num_words)[self._sample_index]
        if within_type:  # each type gets its own copy of the words
            shift += self._label * num_words.sum()
        start, end = self._start + shift, self._end + shift
        order = np.lexsort((-end, start))
        inside = np.zeros(len(order), dtype=bool)
        inside[order[1:]] = start[order[1:]] < np.maximum.accumulate(end[order])[:-1]
        return inside
