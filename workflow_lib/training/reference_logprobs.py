"""Computes and stores the starting model's log-probabilities, for tasks such as DPO whose loss compares with them.

They are kept in the store, the training's folder.
"""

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
"""How many consecutive sample indices share a file. An interruption loses at most one file's work."""
TRAIN_KEY = "train"
"""The `data_key` of the training data."""


class LogProbChunk(NamedTuple):
    """Names the samples whose log-probabilities go into one file."""

    data_key: str
    """`TRAIN_KEY`, or the content digest of a validation split."""
    sample_indices: list[int]
    """The indices in ascending order. For the training data, only those of samples that the plan uses."""


class ReferenceLogProbs:
    """Writes and reads the reference log-probabilities of a training's samples, which are computed only once."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._load = lru_cache(256)(partial(np.load, mmap_mode="r"))

    def find_missing_chunks(self) -> list[LogProbChunk]:
        """Returns the chunks that are still to be computed. A task that needs no reference has none."""
        chunks = self._iter_chunks() if self._store.spec.task.needs_baseline else ()
        return [chunk for chunk in chunks if not self._chunk_path(chunk.data_key, chunk.sample_indices[0]).exists()]

    def compute(self, chunks: Sequence[LogProbChunk], score_fn: Callable[[list[Sample]], Sequence[Any]]) -> None:
        """Scores each chunk's samples and saves the result. `score_fn` returns nothing on ranks that must not write."""
        store, read = self._store, self._store.open_sample_reader()
        readers = store.validation_readers(store.monitor) if store.monitor else []
        keys = [data.content for data in store.monitor.data] if store.monitor else []
        read_held_out = cache(lambda key: list(readers[keys.index(key)]))
        for key, indices in chunks:
            if scores := score_fn([read(i) if key == TRAIN_KEY else read_held_out(key)[i] for i in indices]):
                table = np.full((indices[-1] % SAMPLES_PER_FILE + 1, len(scores[0])), np.nan, dtype=np.float32)
                table[np.array(indices) % SAMPLES_PER_FILE] = scores
                with atomic_file(self._chunk_path(key, indices[0])) as file:
                    np.save(file, table)

    def attach(self, data_key: str, sample_index: int, sample: Sample) -> Sample:
        """Returns the sample with its stored log-probabilities added, or unchanged if the task needs none."""
        if not self._store.spec.task.needs_baseline:
            return sample
        table = self._load(self._chunk_path(data_key, sample_index))
        return with_reference_logprobs(sample, table[sample_index % SAMPLES_PER_FILE])

    def _iter_chunks(self) -> Iterator[LogProbChunk]:
        monitor = self._store.monitor
        held_out = {data.content: np.arange(data.cache.num_samples) for data in (monitor.data if monitor else ())}
        for key, indices in {TRAIN_KEY: np.unique(self._store.plan.order), **held_out}.items():
            parts = np.split(indices, np.flatnonzero(np.diff(indices // SAMPLES_PER_FILE)) + 1)
            yield from (LogProbChunk(key, part.tolist()) for part in parts if len(part))

    def _chunk_path(self, data_key: str, sample_index: int) -> Path:
        return self._store.reference_logprobs_dir / f"{data_key[:16]}-{sample_index // SAMPLES_PER_FILE:06d}.npy"


def with_reference_logprobs(sample: Sample, logprobs: Array) -> Sample:
    """Returns a copy of the sample with `logprobs` in its `REFERENCE_LOG_PROBS` field."""
    return replace(sample, fields=sample.fields | {REFERENCE_LOG_PROBS: logprobs})
