"""Which records a training saw at which step. It reads the store alone, and no token."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.cache import ITEM, ORIGIN, Chunk, Origin, Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.training.steplog import batch_digest, read_log
from workflow_lib.training.store import Store

OPEN_CHUNKS = 256


class Ledger:
    def __init__(self, store: Store) -> None:
        if not store.record.exists():
            raise ShardlineError(
                f"{store.root}, which holds the plan of that training, is out of reach. "
                "Run this in its project, or set `store` to where the store is now."
            )
        self._store = store
        self._chunks = [(reader, chunk) for reader in store.data for chunk in reader.cache.chunks]
        self._starts = [0, *accumulate(chunk.samples for _, chunk in self._chunks)]
        self._fields = lru_cache(OPEN_CHUNKS)(lambda number: _read_origins(*self._chunks[number]))
        self.recorded = {line["step"]: line for line in read_log(store.steps)}

    def samples(self, step: int) -> list[Sample]:
        """Only where they are the ones that the ranks loaded."""
        if step not in self.recorded:
            raise ShardlineError(f"Step {step:,} was not trained: {self._store.steps} ends at {len(self.recorded):,}.")
        samples = list(map(self._sample, self._store.plan.samples(step).tolist()))
        if batch_digest([sample.key for sample in samples]) != self.recorded[step]["batch_digest"]:
            raise ShardlineError(
                f"At step {step:,}, the plan in {self._store.root} does not match the batch_digest that the ranks "
                "recorded, so there is no answer to trust. `shardline audit --verify` names what has changed."
            )
        return samples

    def origins(self, dataset: int, file: int) -> Iterator[tuple[Array, Array]]:
        """For each chunk: the samples that draw on a file, and the first line of the record that each draws on."""
        for number, (reader, chunk) in enumerate(self._chunks):
            if reader is self._store.data[dataset]:
                bounds, values = self._fields(number)[ORIGIN]
                rows = Origin(*values.reshape(-1, len(Origin._fields)).T)
                owners = np.repeat(np.arange(chunk.samples), np.diff(bounds) // len(Origin._fields))
                yield self._starts[number] + owners[rows.file == file], np.asarray(rows.line)[rows.file == file]

    def steps_with(self, samples: Array, last_step: int) -> list[int]:
        plan = self._store.plan
        positions = np.flatnonzero(np.isin(plan.order[: plan.step_bounds[last_step]], samples))
        steps: list[int] = np.unique(np.searchsorted(plan.step_bounds, positions, side="right")).tolist()
        for step in steps:
            self.samples(step)
        return steps

    def _sample(self, sample: int) -> Sample:
        number = bisect_right(self._starts, sample) - 1
        row = sample - self._starts[number]
        fields = {name: values[at[row] : at[row + 1]] for name, (at, values) in self._fields(number).items()}
        return Sample(fields, self._chunks[number][0].cache)


def _read_origins(reader: CacheReader, chunk: Chunk) -> dict[str, tuple[Array, Array]]:
    fields = [field for field in (ORIGIN, ITEM) if field in reader.cache.dtypes]
    files = {name: digest for name, digest in chunk.files.items() if name.split(".")[-2] in fields}
    if changed := changed_files(reader.folder, files):
        raise ShardlineError(f"{reader.folder / changed[0]}, which lists the samples' lines, is missing or damaged.")
    return {field: reader.ragged(chunk, field) for field in fields}
