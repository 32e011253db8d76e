"""Estimates from the size of its input how much time and memory a CPU job needs, and how long a training is.

The rates are about a quarter of those in docs/reference/performance.md. A job that still runs out is resubmitted with
twice as much. A part is the share of a split that one of several parallel jobs handles.
"""

import math
from contextlib import suppress
from typing import NamedTuple

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.config.split_sizes import PART_BYTES, deal_split, estimate_source_bytes, estimate_split_bytes
from workflow_lib.core.settings import CorruptFileError
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.shards.pieces import read_pieces
from workflow_lib.stages.jobs import Job
from workflow_lib.stages.jobs.data import DatasetSplit, SplitJob, ValidateJob

START_MINUTES = 10
"""The time that every CPU job gets on top of its work, since imports can take minutes on a shared filesystem."""
BASE_MEMORY_GB = 2
"""The memory that every CPU job gets on top of what its data takes."""
SHARD_MEMORY_GB = 4
"""The further memory of a job that handles a whole part, one shard at a time."""
BYTES_PER_RECORD = 100
"""The size of a short record, by which records are counted until they have been converted."""
BYTES_PER_TOKEN = 4
SCAN_BYTES_PER_SECOND = 2e6
"""How fast `convert` passes over the records that `divide` gives to other splits."""
HASH_BYTES_PER_SECOND = 100e6
"""How fast `plan` verifies a token cache, in bytes of the raw data."""
NEAR_COPY_SECONDS_PER_RECORD, NEAR_COPY_BYTES_PER_SECOND = 3e-4, 10e6
"""What `similarity` adds to `validate`, for the records' signatures and for their passages."""

_PART_BYTES_PER_SECOND = {"convert": 0.5e6, "validate_part": 1e6, "encode": 0.25e6}
_SECONDS_AND_BYTES_PER_RECORD = {
    "validate": (1e-5, 10),
    "analyze": (1e-4, 10),
    "plan": (5e-6, 10),
    "stage": (1e-6, 10),
}


class CpuNeeds(NamedTuple):
    """Holds the time limit and the memory for one job."""

    minutes: int
    memory_gb: float


def estimate_cpu_needs(snapshot: ConfigSnapshot, job: Job) -> CpuNeeds:
    """Returns what a job of a CPU stage should ask for."""
    size, seconds, memory_gb = estimate_input_bytes(snapshot, job), 0.0, 0.0
    if isinstance(job, SplitJob) and job.stage in _PART_BYTES_PER_SECOND:
        share = size * _estimate_part_share(snapshot, job)
        seconds, memory_gb = share / _PART_BYTES_PER_SECOND[job.stage], SHARD_MEMORY_GB * min(share / PART_BYTES, 1)
        if job.stage == "convert" and snapshot.config.datasets[job.split.dataset].divide:
            source_bytes = estimate_source_bytes(snapshot, job.split.dataset, job.split.name)
            seconds += source_bytes / job.split.num_parts / SCAN_BYTES_PER_SECOND
    elif job.stage in _SECONDS_AND_BYTES_PER_RECORD:
        records = sum(_count_records(snapshot, split) for split in _list_splits(snapshot, job))
        if not isinstance(job, ValidateJob):  # a plan has a place for each record in each epoch
            training = snapshot.config.runs[job.wildcards["run"]].training
            records *= training.epochs or max(1, math.ceil((training.max_tokens or 0) * BYTES_PER_TOKEN / max(size, 1)))
        seconds_each, bytes_each = _SECONDS_AND_BYTES_PER_RECORD[job.stage]
        seconds = records * seconds_each + (size / HASH_BYTES_PER_SECOND if job.stage == "plan" else 0)
        memory_gb = records * bytes_each / 1e9
        if isinstance(job, ValidateJob) and job.checks.similarity:
            seconds += records * NEAR_COPY_SECONDS_PER_RECORD + size / NEAR_COPY_BYTES_PER_SECOND
    return CpuNeeds(START_MINUTES + round(seconds / 60), BASE_MEMORY_GB + round(memory_gb, 1))


def estimate_input_bytes(snapshot: ConfigSnapshot, job: Job) -> int:
    """Returns the raw size of all the splits that a job works on, even if it handles only one part."""
    return sum(estimate_split_bytes(snapshot, split.dataset, split.name) for split in _list_splits(snapshot, job))


def estimate_training_tokens(snapshot: ConfigSnapshot, run: str) -> int:
    """Returns roughly how many tokens a run trains on. Media count by their bytes, which makes their runs long."""
    settings = snapshot.config.runs[run]
    training, batching = settings.training, settings.batching
    if training.max_tokens:
        return training.max_tokens
    if training.max_steps is not None:
        return training.max_steps * (batching.global_batch_tokens or batching.global_batch_size * batching.cutoff_len)
    size = sum(estimate_split_bytes(snapshot, dataset, TRAIN_SPLIT) for dataset in settings.datasets_trained_on)
    return round(size / BYTES_PER_TOKEN * (training.epochs or 1))


def _estimate_part_share(snapshot: ConfigSnapshot, job: SplitJob) -> float:
    """Returns the job's share of its split's bytes. A piece, such as a compressed file, may exceed an even share."""
    sizes = [sum(piece.size for piece in part) for part in deal_split(snapshot, job.split.dataset, job.split.name)]
    return sizes[int(job.wildcards["part"])] / max(sum(sizes), 1)


def _list_splits(snapshot: ConfigSnapshot, job: Job) -> list[DatasetSplit]:
    if isinstance(job, SplitJob):
        return [job.split]
    if isinstance(job, ValidateJob):
        return job.splits
    config = snapshot.config
    datasets = config.runs[job.wildcards["run"]].data.all_datasets
    names = ((dataset, split) for dataset in datasets for split in config.datasets[dataset].sources)
    return [DatasetSplit.from_snapshot(snapshot, *name) for name in names]


def _count_records(snapshot: ConfigSnapshot, split: DatasetSplit) -> int:
    """Counts by the first part once that is converted, since the parts are of about equal size."""
    with suppress(FileNotFoundError, CorruptFileError):
        pieces = read_pieces([snapshot.layout.converted_part(split.dataset, split.name, 0)])
        if samples := sum(piece.samples for piece in pieces):
            return samples * split.num_parts
    return estimate_split_bytes(snapshot, split.dataset, split.name) // BYTES_PER_RECORD
