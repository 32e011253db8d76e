"""Runs the controlling `snakemake` as a SLURM job, which submits a successor before its time limit."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from workflow_lib.config.cluster import ClusterSettings
from workflow_lib.controller import recovery
from workflow_lib.core import slurm
from workflow_lib.core.errors import ShardlineError

JOB_NAME = "shardline-controller"
"""The controller job's SLURM name, and also its comment, by which it is found in the queue."""
CONTROLLER_LOG = Path("shardline-controller.log")
"""The file that the controller job and all its successors append their output to."""
HANDOVER_FRACTION = 0.25
"""The handover comes this fraction of the job's time before its limit, but at most `MAX_HANDOVER_SECONDS` before."""
MAX_HANDOVER_SECONDS = 120
"""The earliest, in seconds before its time limit, that a controller job hands over to its successor."""
POLL_SECONDS = 5
"""The pause between checks of whether Snakemake, or the previous controller's jobs, have ended."""


def snakemake_command(arguments: Sequence[str]) -> list[str]:
    """Returns the command that runs Snakemake with this Python."""
    return [sys.executable, "-m", "snakemake", *arguments]


def submit_controller(cluster: ClusterSettings, arguments: Sequence[str]) -> str:
    """Submits a controller job that passes `arguments` to Snakemake, and returns the job's id.

    Raises `ShardlineError` if this folder already has a controller job.
    """
    if ids := [job.id for job in recovery.list_workflow_jobs(JOB_NAME) if job.comment == JOB_NAME]:
        raise ShardlineError(f"Job {ids[0]} already controls this folder. Follow it with `tail -f {CONTROLLER_LOG}`.")
    return _sbatch([f"--time={cluster.controller_time}", *cluster.cpu_allocation().sbatch_options], arguments)


def _sbatch(options: Sequence[str], arguments: Sequence[str], after: str | None = None) -> str:
    """Submits this module as a job, which starts once the job `after` has ended. Returns the new job's id."""
    command = shlex.join([sys.executable, "-m", __spec__.name, shlex.join(options), *arguments])
    flags = ["--parsable", "--export=ALL", f"--job-name={JOB_NAME}", f"--comment={JOB_NAME}"]
    flags += [f"--output={CONTROLLER_LOG}", "--open-mode=append", "--requeue", *options]
    flags += [f"--dependency=afterany:{after}"] if after else []
    return slurm.run_command("sbatch", *flags, stdin=f"#!/bin/sh\nexec {command}\n").split(";")[0]


def run_controller(options: Sequence[str], arguments: Sequence[str]) -> int:
    """Runs Snakemake inside the controller job, once the previous controller's jobs have ended.

    Near the time limit, it kills Snakemake and submits a successor with the same sbatch `options`. Returns the job's
    exit status.
    """
    job, cancelled = os.environ["SLURM_JOB_ID"], threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: cancelled.set())
    left = slurm.job_seconds_left(job)
    handover = time.time() + left - min(HANDOVER_FRACTION * left, MAX_HANDOVER_SECONDS) if left else float("inf")
    print(f"Controller job {job} has started.", flush=True)

    def wait_while(busy: Callable[[], object]) -> bool:
        """Waits until `busy` is false. Returns False if the handover or a cancellation comes first."""
        while busy():
            if cancelled.wait(min(POLL_SECONDS, max(0, handover - time.time()))) or time.time() >= handover:
                return False
        return True

    if earlier := _leftover_jobs():
        print(f"Waiting for the last controller's jobs: {', '.join(earlier)}.", flush=True)
    if wait_while(_leftover_jobs):
        process = subprocess.Popen(snakemake_command(["--profile", "slurm", *arguments]), start_new_session=True)
        if wait_while(lambda: process.poll() is None):
            return process.returncode
        if cancelled.is_set():
            process.send_signal(signal.SIGINT)  # SIGINT makes Snakemake cancel its jobs
            return process.wait()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # SIGKILL leaves its jobs running
        process.wait()
    if cancelled.is_set():
        return 1
    successor = _sbatch(options, arguments, after=job)
    print(f"Controller job {job} is near its time limit. Job {successor} takes over.", flush=True)
    return 0


def _leftover_jobs() -> list[str]:
    try:
        return [job.id for job in recovery.list_workflow_jobs()]
    except slurm.SlurmError as error:  # a busy slurmctld must not end a week-long workflow
        return [f"unknown ({error})"]


if __name__ == "__main__":
    sys.exit(run_controller(shlex.split(sys.argv[1]), sys.argv[2:]))
