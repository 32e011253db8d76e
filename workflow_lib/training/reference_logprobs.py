"""The untrained model's scores, for a task that measures against them. They are computed once, and stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.files import atomic_file
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.learner import REFERENCE_LOG_PROBS
from workflow_lib.training.store import RunStore

SAMPLES_PER_FILE = 2048
"""Samples in a file. An interruption loses at most one file's work."""
TRAIN_KEY = "train"


class LogProbChunk(NamedTuple):
    data_key: str
    """`TRAINING`, or the content of a validation split."""
    sample_indices: list[int]
    """Of a training piece's samples, only those that the plan reaches."""


class ReferenceLogProbs:
    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._open = lru_cache(256)(partial(np.load, mmap_mode="r"))

    def find_missing_chunks(self) -> list[LogProbChunk]:
        if not self._store.spec.task.needs_baseline:
            return []
        return [
            piece
            for piece in self._iter_chunks()
            if not self._chunk_path(piece.data_key, piece.sample_indices[0]).exists()
        ]

    def compute(self, chunks: Sequence[LogProbChunk], score_fn: Callable[[list[Sample]], Sequence[Any]]) -> None:
        """`score` gives nothing on the ranks that are not to write."""
        store, read = self._store, self._store.open_sample_reader()
        readers = store.validation_readers(store.monitor) if store.monitor else []
        contents = [data.content for data in store.monitor.data] if store.monitor else []
        held_out = cache(lambda data: list(readers[contents.index(data)]))
        for data, numbers in chunks:
            if results := score_fn(list(map(read if data == TRAIN_KEY else held_out(data).__getitem__, numbers))):
                table = np.full((numbers[-1] % SAMPLES_PER_FILE + 1, len(results[0])), np.nan, dtype=np.float32)
                table[np.array(numbers) % SAMPLES_PER_FILE] = results
                with atomic_file(self._chunk_path(data, numbers[0])) as file:
                    np.save(file, table)

    def attach(self, data_key: str, sample_index: int, sample: Sample) -> Sample:
        if not self._store.spec.task.needs_baseline:
            return sample
        return with_reference_logprobs(
            sample, self._open(self._chunk_path(data_key, sample_index))[sample_index % SAMPLES_PER_FILE]
        )

    def _iter_chunks(self) -> Iterator[LogProbChunk]:
        monitor = self._store.monitor
        wanted = {data.content: np.arange(data.cache.num_samples) for data in (monitor.data if monitor else ())}
        for data, numbers in {TRAIN_KEY: np.unique(self._store.plan.order), **wanted}.items():
            parts = np.split(numbers, np.flatnonzero(np.diff(numbers // SAMPLES_PER_FILE)) + 1)
            yield from (LogProbChunk(data, part.tolist()) for part in parts if len(part))

    def _chunk_path(self, data: str, number: int) -> Path:
        return self._store.reference_logprobs_dir / f"{data[:16]}-{number // SAMPLES_PER_FILE:06d}.npy"


def with_reference_logprobs(sample: Sample, logprobs: Array) -> Sample:
    return replace(sample, fields=sample.fields | {REFERENCE_LOG_PROBS: logprobs})
