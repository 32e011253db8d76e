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
from workflow_lib.tasks.learner import BASELINE
from workflow_lib.training.store import Store

PIECE = 2048
"""Samples in a file. An interruption loses at most one file's work."""
TRAINING = "train"


class Piece(NamedTuple):
    data: str
    """`TRAINING`, or the content of a validation split."""
    numbers: list[int]
    """Of a training piece's samples, only those that the plan reaches."""


class Baselines:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._open = lru_cache(256)(partial(np.load, mmap_mode="r"))

    def missing(self) -> list[Piece]:
        if not self._store.spec.task.needs_baseline:
            return []
        return [piece for piece in self._pieces() if not self._path(piece.data, piece.numbers[0]).exists()]

    def compute(self, pieces: Sequence[Piece], score: Callable[[list[Sample]], Sequence[Any]]) -> None:
        """`score` gives nothing on the ranks that are not to write."""
        store, read = self._store, self._store.sample_reader()
        readers = store.validation_data(store.monitor) if store.monitor else []
        contents = [data.content for data in store.monitor.data] if store.monitor else []
        held_out = cache(lambda data: list(readers[contents.index(data)]))
        for data, numbers in pieces:
            if results := score(list(map(read if data == TRAINING else held_out(data).__getitem__, numbers))):
                table = np.full((numbers[-1] % PIECE + 1, len(results[0])), np.nan, dtype=np.float32)
                table[np.array(numbers) % PIECE] = results
                with atomic_file(self._path(data, numbers[0])) as file:
                    np.save(file, table)

    def attach(self, data: str, number: int, sample: Sample) -> Sample:
        if not self._store.spec.task.needs_baseline:
            return sample
        return with_baseline(sample, self._open(self._path(data, number))[number % PIECE])

    def _pieces(self) -> Iterator[Piece]:
        monitor = self._store.monitor
        wanted = {data.content: np.arange(data.cache.samples) for data in (monitor.data if monitor else ())}
        for data, numbers in {TRAINING: np.unique(self._store.plan.order), **wanted}.items():
            parts = np.split(numbers, np.flatnonzero(np.diff(numbers // PIECE)) + 1)
            yield from (Piece(data, part.tolist()) for part in parts if len(part))

    def _path(self, data: str, number: int) -> Path:
        return self._store.baselines / f"{data[:16]}-{number // PIECE:06d}.npy"


def with_baseline(sample: Sample, scores: Array) -> Sample:
    return replace(sample, fields=sample.fields | {BASELINE: scores})
