"""Runs SLURM's commands, and asks `squeue` about jobs."""

import getpass
import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.errors import ShardlineError

RETRY_DELAYS_SECONDS = (2, 5, 15)
"""The pause before each retry of a command that failed because slurmctld was busy."""


class SlurmError(ShardlineError):
    """Reports that a SLURM command failed or could not be run."""


class SlurmJob(NamedTuple):
    """Describes one job as `squeue` lists it."""

    id: str
    state: str
    """SLURM's name for the state, such as `PENDING` or `RUNNING`."""
    comment: str
    """The job's `--comment`, by which Shardline tells which rule or controller the job belongs to."""
    workdir: Path
    """The job's working directory, by which Shardline tells which project the job belongs to."""


def run_command(*command: str, stdin: str | None = None, env: dict[str, str] | None = None) -> str:
    """Returns a SLURM command's output. Retries while slurmctld is too busy, and raises `SlurmError` on failure."""
    for delay in (*RETRY_DELAYS_SECONDS, None):
        try:
            result = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, timeout=120)
        except (FileNotFoundError, subprocess.TimeoutExpired) as error:
            raise SlurmError(f"`{command[0]}` cannot be reached. Run this on the cluster's login node.") from error
        if not result.returncode:
            return result.stdout.strip()
        if delay is None or not re.search("timed out|temporarily|Unable to contact", result.stderr):
            break
        time.sleep(delay)
    raise SlurmError(f"`{command[0]}` failed: {result.stderr.strip()}")


def current_job_id() -> str | None:
    """Returns the id of the SLURM job that this process runs in, or None outside a job."""
    return os.environ.get("SLURM_JOB_ID")


def list_active_jobs() -> list[SlurmJob]:
    """Lists this user's jobs that are pending, running or still being cleaned up."""
    rows = run_command("squeue", "--noheader", "--all", f"--user={getpass.getuser()}", "--format=%i|%T|%k|%Z")
    cells = [row.split("|", 3) for row in rows.splitlines()]
    return [SlurmJob(id, state, comment, Path(workdir)) for id, state, comment, workdir in cells]


def job_start_time(job_id: str) -> str | None:
    """Returns when the job last started, in Unix seconds, or None if it has no processes.

    A requeue keeps the job's id, but not this time.
    """
    try:
        in_seconds = os.environ | {"SLURM_TIME_FORMAT": "%s"}  # so that the time is the same in every time zone
        row = run_command("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%S", env=in_seconds)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    state, _, start = row.partition("|")
    return start if state in ("RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED", "STOPPED") else None


def job_seconds_left(job_id: str) -> int | None:
    """Returns the seconds until the job's time limit, or None for a job without a limit."""
    left = run_command("squeue", "--noheader", f"--jobs={job_id}", "--format=%L")
    return parse_duration(left) if left[:1].isdigit() else None


def parse_duration(text: str) -> int:
    """Converts squeue's `[days-][hours:]minutes:seconds` to seconds."""
    days, _, clock = text.rpartition("-")
    seconds = sum(int(number) * 60**power for power, number in enumerate(reversed(clock.split(":"))))
    return int(days or 0) * 86_400 + seconds
