"""Assigns records to shards from their unparsed entries alone."""

from collections.abc import Iterator
from typing import Any

from workflow_lib.formats.base import DatasetSettings, Entry


class ShardAssigner:
    """Fills shards in order, and starts the next one at `shard_samples` records or `shard_mb` of media."""

    def __init__(self, settings: DatasetSettings) -> None:
        self._max_samples, self._max_bytes = settings.shard_samples, settings.shard_mb * 1e6
        self._shard = self._num_samples = self._num_bytes = 0

    @property
    def num_shards(self) -> int:
        """The number of shards that have an entry so far."""
        return self._shard + bool(self._num_samples)

    def assign(self, entry: Entry[Any]) -> int:
        """Returns the shard number of the next entry. A shard exceeds its limits to keep an episode together."""
        if not entry.same_shard_as_previous:
            self._leave_full_shard()
        self._num_samples += 1
        self._num_bytes += entry.media_bytes
        return self._shard

    def assign_texts(self, count: int) -> Iterator[tuple[int, slice]]:
        """Yields each shard that the next `count` texts go to, with the slice of them that it takes."""
        start = 0
        while start < count:
            self._leave_full_shard()
            taken = min(count - start, self._max_samples - self._num_samples)
            self._num_samples += taken
            yield self._shard, slice(start, start := start + taken)

    def _leave_full_shard(self) -> None:
        if self._num_samples >= self._max_samples or self._num_bytes >= self._max_bytes:
            self._shard, self._num_samples, self._num_bytes = self._shard + 1, 0, 0
