"""Finds the stale jobs: those whose outputs differ from what a clean build would give.

Snakemake's records are not enough: it deletes a failed job's output and record, and then sees no reason to rebuild
the descendants that still exist. So the decision rests on stamps, which each job writes beside its outputs.
A stamp records digests of the job's settings and code, of its inputs' stamps, and of the files that it wrote.
"""

import os
import secrets
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

from workflow_lib.config.raw_inputs import STATE_DIR, DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import atomic_write_text, list_dir
from workflow_lib.stages.jobs import JOB_CLASSES, Job, iter_dataset_jobs, iter_run_jobs
from workflow_lib.stages.jobs.data import ConvertJob
from workflow_lib.stages.jobs.stamps import Stamp, digest_input_stamps, file_signature

RERUN_MARKER = STATE_DIR / "rerun"
"""This file is an input of every job. It is newer than the outputs of stale jobs, and `ancient` for other jobs."""


class JobGraph:
    """Holds all jobs of a config, and tells which are stale. Each file's state is cached when it is first read."""

    def __init__(self, snapshot: ConfigSnapshot, digests: DigestCache) -> None:
        self._snapshot, self._layout, self._digests = snapshot, snapshot.layout, digests
        self._jobs: dict[tuple[str, ...], Job] = {}
        self._stale_by_output: dict[Path, bool] = {}
        self._read_stamp = cache(Stamp.read_for_output)
        # One listing for each folder, since a parallel filesystem is slow to answer for each file.
        self._list_folder = cache(lambda folder: set(list_dir(folder)))
        self._has_lost_shard = cache(self._lists_missing_shard)

    def get_job(self, stage: str, **wildcards: str) -> Job:
        """Returns the job for these wildcards of a stage, which is named like its Snakemake rule."""
        if (key := (stage, *(wildcards[name] for name in sorted(wildcards)))) not in self._jobs:
            self._jobs[key] = JOB_CLASSES[stage].from_snapshot(self._snapshot, **wildcards)
        return self._jobs[key]

    def is_stale(self, job: Job) -> bool:
        """Returns whether the job, or a job upstream of it, has never finished, has changed, or has lost a file."""
        if (output := job.outputs(self._layout)[0]) not in self._stale_by_output:
            self._stale_by_output[output] = not self._is_up_to_date(job)
        return self._stale_by_output[output]

    def filter_stale_outputs(self, outputs: Iterable[Path]) -> list[Path]:
        """Returns the outputs whose jobs are stale. Outputs of the user's own rules are ignored."""
        return [path for path in outputs if path in self._job_by_output and self.is_stale(self._job_by_output[path])]

    def update_rerun_marker(self) -> None:
        """Makes the marker newer than every stale output, so that Snakemake reruns those jobs."""
        stale = [output for output, job in self._job_by_output.items() if self._exists(output) and self.is_stale(job)]
        # Snakemake takes the age of a folder from a hidden file in that folder.
        stale += [entry for output in stale if output.is_dir() for entry in list_dir(output)]
        newest = max((path.stat().st_mtime for path in stale), default=0)
        if not RERUN_MARKER.exists() or RERUN_MARKER.stat().st_mtime <= newest:
            atomic_write_text(RERUN_MARKER, secrets.token_hex())  # Snakemake ignores an input with unchanged content
            if RERUN_MARKER.stat().st_mtime <= newest:  # the results may lie on a disk whose clock is ahead
                os.utime(RERUN_MARKER, (newest + 0.001,) * 2)

    @cached_property
    def _job_by_output(self) -> dict[Path, Job]:
        snapshot, config = self._snapshot, self._snapshot.config
        listed = [job for dataset in config.datasets for job in iter_dataset_jobs(snapshot, dataset)]
        listed += [job for run in config.runs for job in iter_run_jobs(snapshot, run)]
        listed += [("score_baseline", {"baseline": name}) for name in config.baselines]
        jobs = [*(self.get_job(stage, **wildcards) for stage, wildcards in listed), self.get_job("compare")]
        return {output: job for job in jobs for output in job.outputs(self._layout)}

    def _is_up_to_date(self, job: Job) -> bool:
        outputs, inputs = job.outputs(self._layout), job.inputs(self._layout)
        if job.is_content_addressed:
            return all(map(self._exists, outputs))
        # A shard is a link to a file of `convert`, so one that was deleted for its damage must not be linked again.
        if isinstance(job, ConvertJob) and self._has_lost_shard(job.split.manifest_path(self._layout)):
            return False
        stamp = self._read_stamp(outputs[0])
        return (
            stamp is not None
            and all(self._read_stamp(output) == stamp for output in outputs)
            and stamp.param == digest_value(job.snakemake_param())
            and stamp.upstream == digest_input_stamps(map(self._read_stamp, inputs))
            and all(map(self._exists, job.order_only_inputs(self._layout)))
            and not any(self.is_stale(self._job_by_output[path]) for path in inputs)
            and all(self._is_intact(name, digest) for name, digest in stamp.files.items())
        )

    def _lists_missing_shard(self, manifest: Path) -> bool:
        names = stamp.files if (stamp := self._read_stamp(manifest)) else {}
        return not all(self._is_intact(name, None) for name in names if name.endswith(".tar"))

    def _is_intact(self, name: str, digest: str | None) -> bool:
        file = self._layout.from_portable_name(name)
        return self._exists(file) and (digest is None or file_signature(file, self._digests.digest) == digest)

    def _exists(self, file: Path) -> bool:
        return file in self._list_folder(file.parent)
