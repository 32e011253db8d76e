"""Which shard each record goes to, and so which job. It follows from the entries alone, before any is parsed."""

from typing import Any

from workflow_lib.formats.base import DatasetSettings, Entry


class ShardAssigner:
    def __init__(self, settings: DatasetSettings) -> None:
        self._max_samples, self._max_bytes = settings.shard_samples, settings.shard_mb * 1e6
        self._shard = self._num_samples = self._num_bytes = 0

    def assign(self, entry: Entry[Any]) -> int:
        """Both limits are soft, since an episode stays whole."""
        if not entry.same_shard_as_previous and (
            self._num_samples >= self._max_samples or self._num_bytes >= self._max_bytes
        ):
            self._shard, self._num_samples, self._num_bytes = self._shard + 1, 0, 0
        self._num_samples += 1
        self._num_bytes += entry.media_bytes
        return self._shard
