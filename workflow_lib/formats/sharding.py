"""Which shard each record goes to, and so which job. It follows from the entries alone, before any is parsed."""

from typing import Any

from workflow_lib.formats.base import DatasetSettings, Entry


class ShardCutter:
    def __init__(self, settings: DatasetSettings) -> None:
        self._most_samples, self._most_bytes = settings.shard_samples, settings.shard_mb * 1e6
        self._shard = self._samples = self._bytes = 0

    def place(self, entry: Entry[Any]) -> int:
        """Both limits are soft, since an episode stays whole."""
        if not entry.continues and (self._samples >= self._most_samples or self._bytes >= self._most_bytes):
            self._shard, self._samples, self._bytes = self._shard + 1, 0, 0
        self._samples += 1
        self._bytes += entry.size
        return self._shard
