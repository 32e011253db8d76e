"""Looks up which records a training used at which step. It reads only the store, and loads no tokens.

The store is the training's own folder. Its plan lists each step's samples by their index among all training samples.
The samples are kept in chunks, the files of the token cache, with the raw file and line that each came from.
"""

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
"""The most chunks whose samples' origins are kept in memory."""


class SampleHistory:
    """Maps a training's steps to their samples and back, checking each answer against the step log."""

    def __init__(self, store: RunStore) -> None:
        if not store.spec_path.exists():
            fix = "Run this command in the training's project, or set `store` to where the store is now."
            raise ShardlineError(f"{store.root}, which holds the plan of the training, is out of reach. {fix}")
        self._store = store
        self._chunks = [(reader, chunk) for reader in store.train_readers for chunk in reader.cache.chunks]
        self._chunk_starts = [0, *accumulate(chunk.samples for _, chunk in self._chunks)]
        self._origin_fields = lru_cache(MAX_OPEN_CHUNKS)(lambda index: _read_origins(*self._chunks[index]))
        self.step_log = {line["step"]: line for line in read_step_log(store.step_log_path)}
        """Maps each step that this training ran, counted from 1, to its parsed line of steps.jsonl."""

    def samples_at_step(self, step: int) -> list[Sample]:
        """Returns a step's samples, with only their origins. Raises unless they match what the ranks logged."""
        store, step_log = self._store, self.step_log
        if step not in step_log:
            raise ShardlineError(f"Step {step:,} was not trained: {store.step_log_path} ends at {len(step_log):,}.")
        samples = list(map(self._load_sample, store.plan.step_samples(step).tolist()))
        if digest_sample_keys([sample.key for sample in samples]) != step_log[step]["batch_digest"]:
            raise ShardlineError(
                f"At step {step:,}, the plan in {store.root} does not match the batch_digest that the ranks "
                "recorded, so there is no answer to trust. `shardline audit --verify` names what has changed."
            )
        return samples

    def iter_sample_lines(self, dataset_index: int, file_index: int) -> Iterator[tuple[Array, Array]]:
        """Yields two aligned arrays for each chunk: the indices of samples from a raw file, and their records' lines.

        A sample that is made from several records appears once for each, with the line on which that record starts.
        `dataset_index` counts the training's datasets, and `file_index` that dataset's raw files, both from 0.
        """
        for index, (reader, chunk) in enumerate(self._chunks):
            if reader is self._store.train_readers[dataset_index]:
                bounds, values = self._origin_fields(index)[ORIGIN_FIELD]
                origins = SampleOrigin(*values.reshape(-1, len(SampleOrigin._fields)).T)
                rows = np.repeat(np.arange(chunk.samples), np.diff(bounds) // len(SampleOrigin._fields))
                in_file = origins.file == file_index
                yield self._chunk_starts[index] + rows[in_file], np.asarray(origins.line)[in_file]

    def steps_containing(self, samples: Array, last_step: int) -> list[int]:
        """Returns the steps, up to and including `last_step`, that trained on any of these sample indices."""
        plan = self._store.plan
        positions = np.flatnonzero(np.isin(plan.order[: plan.step_bounds[last_step]], samples))
        steps: list[int] = np.unique(np.searchsorted(plan.step_bounds, positions, side="right")).tolist()
        for step in steps:
            self.samples_at_step(step)  # raises if the plan and the step log disagree
        return steps

    def _load_sample(self, sample: int) -> Sample:
        index = bisect_right(self._chunk_starts, sample) - 1
        row = sample - self._chunk_starts[index]
        fields = {name: values[at[row] : at[row + 1]] for name, (at, values) in self._origin_fields(index).items()}
        return Sample(fields, self._chunks[index][0].cache)


def _read_origins(reader: CacheReader, chunk: CacheChunk) -> dict[str, tuple[Array, Array]]:
    """Verifies and reads the fields that locate a chunk's samples in the raw files, each as offsets and values."""
    fields = [field for field in (ORIGIN_FIELD, ITEM_NAME_FIELD) if field in reader.cache.dtypes]
    files = {name: digest for name, digest in chunk.files.items() if name.split(".")[-2] in fields}
    if changed := find_changed_files(reader.folder, files):
        raise ShardlineError(f"{reader.folder / changed[0]}, which lists the samples' lines, is missing or damaged.")
    return {field: reader.read_ragged(chunk, field) for field in fields}
