"""Runs SLURM's commands, and asks `squeue` about jobs."""

import getpass
import os
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.errors import ShardlineError

RETRY_DELAYS_SECONDS = (2, 5, 15)
"""The pause before each retry of a command that failed because slurmctld was busy."""
END_STATES = frozenset(
    ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
)
"""The states that a job never leaves. A job that SLURM requeues shows as `COMPLETING`, and then as `PENDING`."""
UNCOUNTED_MEMORY_MB = 1
"""The memory that SLURM shows for a node whose configuration gives none."""


class SlurmError(ShardlineError):
    """Reports that a SLURM command failed or could not be run."""


class SlurmJob(NamedTuple):
    """Describes one job as `squeue` lists it."""

    id: str
    state: str
    """SLURM's name for the state, such as `PENDING` or `RUNNING`."""
    reason: str
    """Why a pending job waits, such as `Priority`."""
    start: int | None
    """When the job started or is expected to, in Unix seconds, or None if SLURM cannot tell."""
    name: str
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


def list_jobs(with_ended: bool = False) -> list[SlurmJob]:
    """Lists this user's jobs that are pending, running or being cleaned up, and perhaps those that have just ended."""
    options = ["--all", f"--user={getpass.getuser()}", *["--states=all"] * with_ended]
    # Names, comments and folders may hold any printable character, so the separator is a control character.
    rows = _squeue(*options, "--format=%i\1%T\1%r\1%S\1%j\1%k\1%Z").split("\n")
    return [
        SlurmJob(id, state, reason, int(start) if start.isdigit() else None, name, comment, Path(workdir))
        for id, state, reason, start, name, comment, workdir in (
            row.split("\1") for row in rows if row.count("\1") == 6
        )
    ]


class NodeSize(NamedTuple):
    """Holds what one kind of node has."""

    cpus: int
    memory_mb: int
    gpus: dict[str, int]
    """The number of GPUs of each type. GPUs without a type are under the empty name."""


class PartitionLimits(NamedTuple):
    """Holds the most that a job can get in some partitions. What is not known sets no limit."""

    minutes: int | None = None
    nodes: Sequence[NodeSize] = ()

    def cap_minutes(self, minutes: int) -> int:
        """Returns `minutes`, or the time limit if that is less."""
        return min(minutes, self.minutes or minutes)

    def cap_memory(self, memory_mb: int) -> int:
        """Returns `memory_mb`, or the largest node's memory if that is less. A cluster may not count memory at all."""
        largest = max((node.memory_mb for node in self.nodes), default=0)
        return min(memory_mb, largest) if largest > UNCOUNTED_MEMORY_MB else memory_mb

    def count_fitting(self, cpus: int, memory_mb: int, gpus: int = 0, gpu_type: str | None = None) -> int | None:
        """Returns how many jobs of this size fit on the smallest node that takes one. Without nodes it returns None."""

        def count(node: NodeSize) -> int:
            has_gpus = node.gpus.get(gpu_type, 0) if gpu_type else sum(node.gpus.values())
            pairs = ((node.cpus, cpus), (node.memory_mb, memory_mb), (has_gpus, gpus))
            return min(has // needs for has, needs in pairs if needs > 0)

        return min(filter(None, map(count, self.nodes)), default=1) if self.nodes else None


def read_partition_limits(partitions: str | None) -> PartitionLimits:
    """Returns the limits of comma-separated partitions, or of the default one. If sinfo fails, sbatch will judge."""
    try:
        listing = run_command("sinfo", "--noheader", "--all", "--exact", "--format=%P %l %c %m %G")
    except SlurmError:
        return PartitionLimits()
    rows = [row.split() for row in listing.splitlines()]
    rows = [row for row in rows if (row[0].rstrip("*") in partitions.split(",") if partitions else row[0][-1] == "*")]
    has_limit = rows and all(limit[0].isdigit() for _, limit, *_ in rows)
    nodes = [
        NodeSize(int(cpus), int(memory), {kind: int(n) for kind, n in re.findall(r"gpu:(?:([^:(,]+):)?(\d+)", gres)})
        for _, _, cpus, memory, gres in rows
        if cpus.isdigit() and memory.isdigit()
    ]
    return PartitionLimits(max(parse_duration(row[1]) for row in rows) // 60 if has_limit else None, nodes)


def _squeue(*options: str) -> str:
    """Runs `squeue` with times in Unix seconds, and without the user's own defaults, which could hide jobs."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    return run_command("squeue", "--noheader", *options, env=env | {"SLURM_TIME_FORMAT": "%s"})


def job_start_time(job_id: str) -> str | None:
    """Returns when the job last started, in Unix seconds, or None if it has no processes.

    A requeue keeps the job's id, but not this time.
    """
    try:
        row = _squeue("--states=all", f"--jobs={job_id}", "--format=%T|%S")
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    state, _, start = row.partition("|")
    return start if state in ("RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED", "STOPPED") else None


def job_seconds_left(job_id: str) -> int | None:
    """Returns the seconds until the job's time limit, or None for a job without a limit."""
    left = _squeue(f"--jobs={job_id}", "--format=%L")
    return parse_duration(left) if left[:1].isdigit() else None


def parse_duration(text: str) -> int:
    """Converts squeue's `[days-][hours:]minutes:seconds` to seconds."""
    days, _, clock = text.rpartition("-")
    seconds = sum(int(number) * 60**power for power, number in enumerate(reversed(clock.split(":"))))
    return int(days or 0) * 86_400 + seconds
