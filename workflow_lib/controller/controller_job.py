"""Runs the controller as a SLURM job, which hands over to another before its time runs out."""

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
CONTROLLER_LOG = Path("shardline-controller.log")
HANDOVER_FRACTION = 0.25
MAX_HANDOVER_SECONDS = 120
POLL_SECONDS = 5


def snakemake_command(arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "snakemake", *arguments]


def submit_controller(cluster: ClusterSettings, arguments: Sequence[str]) -> str:
    """Returns the job's id. `arguments` go to Snakemake."""
    here = Path.cwd().resolve()
    for job in slurm.list_active_jobs():
        if job.comment == JOB_NAME and job.workdir.resolve() == here:
            raise ShardlineError(
                f"Job {job.id} already controls this folder. Follow it with `tail -f {CONTROLLER_LOG}`."
            )
    site = cluster.cpu_allocation()
    chosen = {"account": site.account, "partition": site.partition, "qos": site.qos}
    options = [f"--{name}={value}" for name, value in chosen.items() if value]
    options += [f"--time={cluster.controller_time}", f"--mem={round(site.memory_gb * 1000)}"]
    return _sbatch(options, arguments)


def _sbatch(options: Sequence[str], arguments: Sequence[str], after: str | None = None) -> str:
    relay = [sys.executable, "-m", __spec__.name, shlex.join(options), *arguments]
    fixed = [
        f"--job-name={JOB_NAME}",
        f"--comment={JOB_NAME}",
        f"--output={CONTROLLER_LOG}",
        "--open-mode=append",
        "--requeue",
    ]
    waits = [f"--dependency=afterany:{after}"] if after else []
    script = f"#!/bin/sh\nexec {shlex.join(relay)}\n"
    return slurm.run_command("sbatch", "--parsable", "--export=ALL", *fixed, *options, *waits, stdin=script).split(";")[
        0
    ]


def run_controller(options: Sequence[str], arguments: Sequence[str]) -> int:
    job, cancelled = os.environ["SLURM_JOB_ID"], threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: cancelled.set())
    left = slurm.job_seconds_left(job)
    handover = time.time() + left - min(HANDOVER_FRACTION * left, MAX_HANDOVER_SECONDS) if left else float("inf")
    print(f"Controller job {job} has started.", flush=True)

    def wait_while(busy: Callable[[], object]) -> bool:
        """False where the job's time is up first, or it is cancelled."""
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
            process.send_signal(signal.SIGINT)  # on which Snakemake cancels its jobs
            return process.wait()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # on which it cannot, and they go on
        process.wait()
    if cancelled.is_set():
        return 1
    print(
        f"Controller job {job} is near its time limit. Job {_sbatch(options, arguments, job)} takes over.",
        flush=True,
    )
    return 0


def _leftover_jobs() -> list[str]:
    try:
        return [job.id for job in recovery.list_workflow_jobs()]
    except slurm.SlurmError as error:  # a busy slurmctld must not end a week-long workflow
        return [f"unknown ({error})"]


if __name__ == "__main__":
    sys.exit(run_controller(shlex.split(sys.argv[1]), sys.argv[2:]))
