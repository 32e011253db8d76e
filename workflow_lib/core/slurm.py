"""The few questions that Shardline asks SLURM."""

import getpass
import os
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from workflow_lib.core.errors import ShardlineError

RETRY_DELAYS_SECONDS = (2, 5, 15)


class SlurmError(ShardlineError):
    pass


@dataclass(frozen=True)
class SlurmJob:
    id: str
    state: str
    comment: str
    workdir: Path


def run_command(*command: str, stdin: str | None = None, env: dict[str, str] | None = None) -> str:
    """Asks again while the controller is too busy to answer."""
    for pause in (*RETRY_DELAYS_SECONDS, None):
        try:
            done = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, timeout=120)
        except (FileNotFoundError, subprocess.TimeoutExpired) as error:
            raise SlurmError(f"`{command[0]}` cannot be reached. Run this on the cluster's login node.") from error
        if not done.returncode:
            return done.stdout.strip()
        if pause is None or not re.search("timed out|temporarily|Unable to contact", done.stderr):
            break
        time.sleep(pause)
    raise SlurmError(f"`{command[0]}` failed: {done.stderr.strip()}")


def current_job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def list_active_jobs() -> list[SlurmJob]:
    """This user's jobs that wait, run or are still being cleaned up."""
    rows = run_command("squeue", "--noheader", "--all", f"--user={getpass.getuser()}", "--format=%i|%T|%k|%Z")
    cells = [row.split("|", 3) for row in rows.splitlines()]
    return [SlurmJob(id, state, comment, Path(workdir)) for id, state, comment, workdir in cells]


def job_start_time(job_id: str) -> str | None:
    """When the job last started, or None once it has no processes. A requeue keeps the id, not this."""
    try:
        in_seconds = os.environ | {"SLURM_TIME_FORMAT": "%s"}  # so that it reads the same in every time zone
        row = run_command("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%S", env=in_seconds)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    state, _, start = row.partition("|")
    return start if state in ("RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED", "STOPPED") else None


def job_seconds_left(job_id: str) -> int | None:
    """None for a job with no time limit."""
    left = run_command("squeue", "--noheader", f"--jobs={job_id}", "--format=%L")
    return parse_duration(left) if left[:1].isdigit() else None


def parse_duration(text: str) -> int:
    """Seconds, from squeue's `[days-][hours:]minutes:seconds`."""
    days, _, clock = text.rpartition("-")
    seconds = sum(int(number) * 60**power for power, number in enumerate(reversed(clock.split(":"))))
    return int(days or 0) * 86_400 + seconds
