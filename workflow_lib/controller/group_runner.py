"""Runs a group of jobs inside its SLURM job: `python -m workflow_lib.controller.group_runner SPEC`.

A branch is the work of one training, or all the work of a group of CPU jobs. Each of its commands is a shell script
that starts Snakemake on some of the jobs. A command is postponed if it is left for another SLURM job. If SLURM requeues
the job, this starts again, and leaves out the jobs that have finished.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from workflow_lib.core import slurm
from workflow_lib.core.processes import kill_process_tree
from workflow_lib.core.settings import FrozenModel, VersionedModel

MIN_SECONDS_TO_START = 60
"""With less time than this before the job's limit, no further command starts."""
EXIT_SECONDS = 15
"""How long before the job's limit the predictions that follow a training are given up."""
MAX_IDLE_NODE_SECONDS = 600
"""The longest that predictions, which use one node, may hold an allocation of several."""


class Command(FrozenModel):
    """Describes one start of Snakemake."""

    script: Path
    """Takes the jobs to run as its arguments."""
    benchmarks: dict[str, Path]
    """Maps each job, as `--target-jobs` names it, to its benchmark file, which exists once the job has finished."""
    follows_training: bool = False
    """Whether the command is given up if it runs out of time."""

    def list_unfinished(self) -> list[str]:
        """Returns the jobs that have yet to run."""
        return [job for job, benchmark in self.benchmarks.items() if not benchmark.exists()]


class GroupSpec(VersionedModel):
    """Tells a SLURM job what to run."""

    branches: list[list[Command]]
    parallel_branches: int
    splits_gpus: bool
    """Whether each running branch gets one of the job's GPUs."""
    num_nodes: int


def postponed_marker(script: Path) -> Path:
    """Returns the file that exists if the job left this command for another job, and so has not failed at it."""
    return script.with_suffix(".postponed")


def run_group(spec: GroupSpec) -> bool:
    """Runs the branches, and returns whether every command that was not postponed has succeeded."""
    return _Runner(spec).run()


class _Runner:
    def __init__(self, spec: GroupSpec) -> None:
        self._spec, self._deadline, self._terminated = spec, float("inf"), threading.Event()
        self._branches = list(filter(None, (list(filter(Command.list_unfinished, each)) for each in spec.branches)))
        self._first = [branch[0] for branch in self._branches[: spec.parallel_branches]]
        self._free_environments = queue.SimpleQueue[dict[str, str]]()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = visible.split(",") if visible else list(map(str, range(spec.parallel_branches)))
        for index in range(spec.parallel_branches):
            own_gpu = {"CUDA_VISIBLE_DEVICES": devices[index]} if spec.splits_gpus else {}
            self._free_environments.put(os.environ | own_gpu)

    def run(self) -> bool:
        # SLURM signals every process of the job, and kills what is left once this one has exited.
        signal.signal(signal.SIGTERM, lambda *_: self._terminated.set())
        commands = [command for branch in self._branches for command in branch]
        for command in commands:
            postponed_marker(command.script).touch()
        with suppress(slurm.SlurmError):  # then SLURM ends a command that is too long, and it is resubmitted as well
            needs_deadline = any(command not in self._first or command.follows_training for command in commands)
            if needs_deadline and (left := slurm.job_seconds_left(os.environ["SLURM_JOB_ID"])) is not None:
                self._deadline = time.monotonic() + left
        with ThreadPoolExecutor(self._spec.parallel_branches) as pool:
            return all(list(pool.map(self._run_branch, self._branches)))

    def _run_branch(self, commands: list[Command]) -> bool:
        environment = self._free_environments.get()
        try:
            for command in commands:
                left = self._deadline - time.monotonic()
                if command not in self._first and (left < MIN_SECONDS_TO_START or self._terminated.is_set()):
                    break
                limit = min(left - EXIT_SECONDS, MAX_IDLE_NODE_SECONDS if self._spec.num_nodes > 1 else sys.maxsize)
                if not _run_command(command, environment, limit if command.follows_training else None):
                    return False
            return True
        finally:
            self._free_environments.put(environment)


def _run_command(command: Command, environment: dict[str, str], seconds: float | None) -> bool:
    """Returns False if the command fails. One that is still running after `seconds` is killed and postponed."""
    postponed_marker(script := command.script).unlink(missing_ok=True)
    with subprocess.Popen(["bash", script, *command.list_unfinished()], env=environment) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            postponed_marker(script).touch()
            kill_process_tree(process.pid)
            return True


if __name__ == "__main__":
    sys.exit(0 if run_group(GroupSpec.read(Path(sys.argv[1]))) else 1)
