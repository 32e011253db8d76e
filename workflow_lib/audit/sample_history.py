"""Which records a training saw at which step. It reads the store alone, and no token."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.cache import ITEM_NAME_FIELD, ORIGIN_FIELD, CacheChunk, Sample, SampleOrigin
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.training.steplog import digest_sample_keys, read_step_log
from workflow_lib.training.store import RunStore

MAX_OPEN_CHUNKS = 256


class SampleHistory:
    def __init__(self, store: RunStore) -> None:
        if not store.spec_path.exists():
            raise ShardlineError(
                f"{store.root}, which holds the plan of that training, is out of reach. "
                "Run this in its project, or set `store` to where the store is now."
            )
        self._store = store
        self._chunks = [(reader, chunk) for reader in store.train_readers for chunk in reader.cache.chunks]
        self._chunk_starts = [0, *accumulate(chunk.samples for _, chunk in self._chunks)]
        self._origin_fields = lru_cache(MAX_OPEN_CHUNKS)(lambda number: _read_origins(*self._chunks[number]))
        self.step_log = {line["step"]: line for line in read_step_log(store.step_log_path)}

    def samples_at_step(self, step: int) -> list[Sample]:
        """Only where they are the ones that the ranks loaded."""
        if step not in self.step_log:
            raise ShardlineError(
                f"Step {step:,} was not trained: {self._store.step_log_path} ends at {len(self.step_log):,}."
            )
        samples = list(map(self._load_sample, self._store.plan.step_samples(step).tolist()))
        if digest_sample_keys([sample.key for sample in samples]) != self.step_log[step]["batch_digest"]:
            raise ShardlineError(
                f"At step {step:,}, the plan in {self._store.root} does not match the batch_digest that the ranks "
                "recorded, so there is no answer to trust. `shardline audit --verify` names what has changed."
            )
        return samples

    def iter_sample_lines(self, dataset_index: int, file_index: int) -> Iterator[tuple[Array, Array]]:
        """For each chunk: the samples that draw on a file, and the first line of the record that each draws on."""
        for number, (reader, chunk) in enumerate(self._chunks):
            if reader is self._store.train_readers[dataset_index]:
                bounds, values = self._origin_fields(number)[ORIGIN_FIELD]
                rows = SampleOrigin(*values.reshape(-1, len(SampleOrigin._fields)).T)
                owners = np.repeat(np.arange(chunk.samples), np.diff(bounds) // len(SampleOrigin._fields))
                yield (
                    self._chunk_starts[number] + owners[rows.file == file_index],
                    np.asarray(rows.line)[rows.file == file_index],
                )

    def steps_containing(self, samples: Array, last_step: int) -> list[int]:
        plan = self._store.plan
        positions = np.flatnonzero(np.isin(plan.order[: plan.step_bounds[last_step]], samples))
        steps: list[int] = np.unique(np.searchsorted(plan.step_bounds, positions, side="right")).tolist()
        for step in steps:
            self.samples_at_step(step)
        return steps

    def _load_sample(self, sample: int) -> Sample:
        number = bisect_right(self._chunk_starts, sample) - 1
        row = sample - self._chunk_starts[number]
        fields = {name: values[at[row] : at[row + 1]] for name, (at, values) in self._origin_fields(number).items()}
        return Sample(fields, self._chunks[number][0].cache)


def _read_origins(reader: CacheReader, chunk: CacheChunk) -> dict[str, tuple[Array, Array]]:
    fields = [field for field in (ORIGIN_FIELD, ITEM_NAME_FIELD) if field in reader.cache.dtypes]
    files = {name: digest for name, digest in chunk.files.items() if name.split(".")[-2] in fields}
    if changed := find_changed_files(reader.folder, files):
        raise ShardlineError(f"{reader.folder / changed[0]}, which lists the samples' lines, is missing or damaged.")
    return {field: reader.read_ragged(chunk, field) for field in fields}
