"""Finds the jobs whose outputs are not what a build from nothing would give.

Snakemake's own records are not enough: it deletes a failed job's output and record, and then sees no reason to rebuild
the descendants that still exist. So the stamps beside the outputs decide.
"""

import os
import secrets
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

from workflow_lib.config.snapshot import STATE, DigestCache, Snapshot
from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import children, write_text
from workflow_lib.stages.jobs import JOBS, Job, jobs_of_dataset, jobs_of_run
from workflow_lib.stages.jobs.stamps import Stamp, signature, upstream_digest

RERUN_MARKER = STATE / "rerun"
"""An input of every job. It is newer than the outputs of stale jobs, and `ancient` for the others."""


class JobGraph:
    """All jobs of a config, and the state of their files when they are first looked at."""

    def __init__(self, snapshot: Snapshot, digests: DigestCache) -> None:
        self._snapshot, self._layout, self._digests = snapshot, snapshot.layout, digests
        self._jobs: dict[tuple[str, ...], Job] = {}
        self._is_stale: dict[Path, bool] = {}
        self._stamp = cache(Stamp.beside)
        # One listing for each folder, since a parallel filesystem is slow to answer for each file.
        self._listing = cache(lambda folder: set(children(folder)))

    def job(self, stage: str, **wildcards: str) -> Job:
        if (key := (stage, *(wildcards[name] for name in sorted(wildcards)))) not in self._jobs:
            self._jobs[key] = JOBS[stage].of(self._snapshot, **wildcards)
        return self._jobs[key]

    def is_stale(self, job: Job) -> bool:
        """Whether the job or one upstream has never finished, has changed since, or has lost a file."""
        if (output := job.outputs(self._layout)[0]) not in self._is_stale:
            self._is_stale[output] = not self._is_current(job)
        return self._is_stale[output]

    def stale_among(self, outputs: Iterable[Path]) -> list[Path]:
        """Returns the stale ones. Outputs of the user's own rules are passed over."""
        return [output for output in outputs if output in self._producers and self.is_stale(self._producers[output])]

    def update_marker(self) -> None:
        """Makes the marker newer than every stale output, so that Snakemake reruns those jobs."""
        stale = (output for output, job in self._producers.items() if self._exists(output) and self.is_stale(job))
        newest = max((path.stat().st_mtime for output in stale for path in [output, *_inside(output)]), default=0)
        if not RERUN_MARKER.exists() or RERUN_MARKER.stat().st_mtime <= newest:
            write_text(RERUN_MARKER, secrets.token_hex())  # Snakemake passes over an input whose content is the same
            if RERUN_MARKER.stat().st_mtime <= newest:  # the results may lie on a disk whose clock is ahead
                os.utime(RERUN_MARKER, (newest + 0.001,) * 2)

    @cached_property
    def _producers(self) -> dict[Path, Job]:
        snapshot, config = self._snapshot, self._snapshot.config
        listed = [
            *(job for dataset in config.datasets for job in jobs_of_dataset(snapshot, dataset)),
            *(job for run in config.runs for job in jobs_of_run(snapshot, run)),
            ("compare", {}),
        ]
        jobs = (self.job(stage, **wildcards) for stage, wildcards in listed)
        return {output: job for job in jobs for output in job.outputs(self._layout)}

    def _is_current(self, job: Job) -> bool:
        outputs, inputs = job.outputs(self._layout), job.inputs(self._layout)
        if job.is_pinned:
            return all(map(self._exists, outputs))
        stamp = self._stamp(outputs[0])
        return (
            stamp is not None
            and all(self._stamp(output) == stamp for output in outputs)
            and stamp.param == digest_value(job.param())
            and stamp.upstream == upstream_digest(map(self._stamp, inputs))
            and all(map(self._exists, job.gates(self._layout)))
            and not any(self.is_stale(self._producers[path]) for path in inputs)
            and all(self._is_intact(self._layout.path_of(name), digest) for name, digest in stamp.files.items())
        )

    def _is_intact(self, file: Path, digest: str | None) -> bool:
        return self._exists(file) and (digest is None or signature(file, self._digests.digest) == digest)

    def _exists(self, file: Path) -> bool:
        return file in self._listing(file.parent)


def _inside(output: Path) -> list[Path]:
    """Snakemake takes the age of a folder from a hidden file in it."""
    return children(output) if output.is_dir() else []
