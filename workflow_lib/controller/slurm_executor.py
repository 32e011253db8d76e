"""Submits groups of jobs through Snakemake's SLURM executor, and follows them. Other jobs are left to the executor.

The executor has no settings for what follows, so its methods are replaced. pyproject.toml pins its minor version.

- It names all jobs by one UUID, by which it finds them. Here a job is found by its id, and named for its run and stage.
- It waits for ever for a job that was pre-empted without a requeue, or that SLURM has purged between two polls.
- It polls more and more slowly, up to every 180 seconds.
- It runs each job through a second Snakemake and `srun`, which drop `SLURM_CONF`, `SLURM_TMPDIR` and nearly every other
  `SLURM_` variable. It also deletes `SLURM_CONF` if the controller itself is a job.

A node is one of Snakemake's jobs.
"""

import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from snakemake.iocontainers import ResourceList
from snakemake_interface_executor_plugins.utils import encode_target_jobs_cli_args

from workflow_lib.controller import group_runner, recovery
from workflow_lib.controller.group_requests import GroupRequest
from workflow_lib.controller.group_runner import Command, GroupSpec, postponed_marker
from workflow_lib.controller.job_groups import Dependencies, Node
from workflow_lib.controller.resubmission import Ending, classify_ending
from workflow_lib.controller.snakemake_internals import make_group_job
from workflow_lib.core import slurm
from workflow_lib.core.console import console
from workflow_lib.core.files import list_dir
from workflow_lib.stages.jobs import Job

LOG_TAIL_BYTES = 100_000
"""How much of the end of a job's SLURM log is searched for why the job ended."""
_BLOCKING_REASONS = re.compile("Partition(Time|Node|Config)|PerJob|PerNode|NotAllowed|Invalid|BadConstraints|(?i:held)")
"""Matches the reasons that SLURM gives for a job that is held, or that asks for more than it may ever have."""


class GroupSubmission:
    """One SLURM job for a group of nodes. It has what the executor's `run_job` reads of a Snakemake job."""

    def __init__(self, request: GroupRequest) -> None:
        self.request = request
        self.nodes = [node for branch in request.branches for nodes in branch for node in nodes]
        subject, self.name, *part = request.name.split(":")
        self.wildcards = [subject, *part]  # with `name`, these give the job's comment and the folder of its log
        self.resources, self.threads = ResourceList(fromdict=request.resources), 1
        self.rule, self.jobid = self.nodes[0].rule, request.name
        self.command = ""
        self.scripts: dict[Node, Path] = {}
        """The script that runs each node."""
        self.job_id: str | None = None
        """SLURM's id of the job, once sbatch has accepted it."""
        self.failure = ""
        """A sentence on how the SLURM job failed, if it did."""

    def is_group(self) -> bool:
        """Returns False, so that the executor names the job's log as it does for a single job."""
        return False

    def register(self, external_jobid: str) -> None:
        """Notes the job's id. The Snakemake inside the job keeps the record of which nodes are running."""
        self.job_id = external_jobid

    def sort_nodes(self, dependencies: Dependencies) -> tuple[list[Node], list[Node]]:
        """Returns the nodes that have succeeded, and those that have failed. The others were not tried to the end.

        Snakemake writes a node's benchmark file last, so that file tells even once SLURM has forgotten the job.
        """
        list_folder = cache(lambda folder: set(list_dir(folder)))  # a listing refreshes what an NFS client remembers
        succeeded, failed, unfinished = list[Node](), list[Node](), set[Node]()
        for node in self.nodes:
            products, marker = map(Path, [*node.output, node.benchmark]), postponed_marker(self.scripts[node])
            has_inputs = unfinished.isdisjoint(dependencies[node])
            if has_inputs and all(path in list_folder(path.parent) for path in products):
                succeeded.append(node)
                continue
            unfinished.add(node)
            if has_inputs and marker not in list_folder(marker.parent):
                failed.append(node)
        return succeeded, failed


OnEnd = Callable[[GroupSubmission, Ending | None], None]
"""Takes a job that has ended, and how it ended unless it succeeded. The ending is None if sbatch refused the job."""


class SlurmExecutor:
    """Adapts one instance of Snakemake's executor, and calls `on_end` from the executor's thread."""

    def __init__(self, executor: Any, dependencies: Dependencies, on_end: OnEnd) -> None:
        self._executor, self._dependencies, self._on_end = executor, dependencies, on_end
        self._unexplained_since: dict[GroupSubmission, float] = {}
        self._warnings: set[str] = set()
        self._format_job, self._check_jobs = executor.format_job_exec, executor.check_active_jobs
        self._report_error = executor.report_job_error
        executor.format_job_exec, executor.check_active_jobs = self._format_job_exec, self._check_active_jobs
        executor.report_job_error = self._report_job_error

    def submit(self, submission: GroupSubmission, jobs: Sequence[Job]) -> None:
        """Writes the job's scripts, and calls sbatch. `jobs` describes the nodes for `shardline status`."""
        request, folder = submission.request, Path(tempfile.mkdtemp(dir=self._executor.tmpdir))
        branches = [
            [
                self._write_command(submission, nodes, folder / f"{n}-{step}.sh", step > 0)
                for step, nodes in enumerate(each)
            ]
            for n, each in enumerate(request.branches)
        ]
        GroupSpec(
            branches=branches,
            parallel_branches=request.parallel_branches,
            splits_gpus=request.parallel_branches > 1 and request.gpus > 0,
            num_nodes=request.resources.get("nodes", 1),
        ).write(spec := folder / "group.json")
        for node in submission.nodes:
            Path(node.benchmark).unlink(missing_ok=True)
        submission.command = f"exec {shlex.join([sys.executable, '-m', group_runner.__name__, os.path.relpath(spec)])}"
        self._executor.run_job(submission)
        if submission.job_id:
            recovery.JobRecord.from_jobs(jobs).write(recovery.job_record_path(submission.job_id))

    def _write_command(self, submission: GroupSubmission, nodes: list[Node], script: Path, follows: bool) -> Command:
        command = self._format_job(make_group_job(nodes)).replace(self._executor.additional_general_args(), "")
        options = f'--keep-going --scheduler greedy --cores {submission.request.parallel_jobs} --target-jobs "$@"'
        script.write_text(f"trap : TERM  # a training saves before it exits\n{command} {options}\n")
        submission.scripts |= dict.fromkeys(nodes, script)
        benchmarks = {encode_target_jobs_cli_args(node.get_target_spec())[0]: Path(node.benchmark) for node in nodes}
        return Command(script=script, benchmarks=benchmarks, follows_training=follows)

    def _format_job_exec(self, job: Any) -> str:
        return job.command if isinstance(job, GroupSubmission) else str(self._format_job(job))

    def _report_job_error(self, info: Any, msg: str = "", **others: Any) -> None:
        if isinstance(info.job, GroupSubmission):
            reason = msg.partition("\n    sbatch call:")[0]
            info.job.failure = f"{info.job.request.name} was not submitted. {reason} Check slurm/cluster.yaml."
            self._on_end(info.job, None)
        else:
            self._report_error(info, msg, **others)

    async def _check_active_jobs(self, active: list[Any]) -> AsyncIterator[Any]:
        async for info in self._check_jobs([info for info in active if not isinstance(info.job, GroupSubmission)]):
            yield info
        if own := [info for info in active if isinstance(info.job, GroupSubmission)]:
            for info in self._poll(own):
                yield info
            seconds = self._executor.executor_settings.init_seconds_before_status_checks
            self._executor.next_seconds_between_status_checks = seconds

    def _poll(self, active: list[Any]) -> list[Any]:
        """Returns those of the executor's `SubmittedJobInfo`s whose jobs have not ended."""
        try:
            listed = {job.id: job for job in slurm.list_jobs(with_ended=True)}
        except slurm.SlurmError as error:  # a busy slurmctld must not end a week-long workflow
            self._warn_once(f"The jobs cannot be checked for now: {error}")
            return active
        return [info for info in active if not self._report_if_ended(info, listed.get(info.external_jobid))]

    def _report_if_ended(self, info: Any, job: slurm.SlurmJob | None) -> bool:
        if job and job.state not in slurm.END_STATES:
            if job.state == "PENDING" and _BLOCKING_REASONS.search(job.reason):
                self._warn_once(f"SLURM may never start job {job.id} ({job.name}): {job.reason}. See cluster.yaml.")
            return False
        submission, log = info.job, info.aux["slurm_logfile"]
        ending = classify_ending(job.state if job else None, _read_tail(log))
        if not submission.sort_nodes(self._dependencies)[1]:
            if not self._executor.executor_settings.keep_successful_logs:
                log.unlink(missing_ok=True)
        elif ending == "vanished":  # its files or its log may be on their way
            since = self._unexplained_since.setdefault(submission, time.monotonic())
            if time.monotonic() - since < self._executor.workflow.execution_settings.latency_wait:
                return False
        state = job.state if job else "a state that SLURM has forgotten"
        submission.failure = f"SLURM job {submission.job_id} ({submission.request.name}) ended in {state}."
        submission.failure += f" Its log is {os.path.relpath(log)}" * log.exists()
        recovery.job_record_path(submission.job_id).unlink(missing_ok=True)
        self._on_end(submission, ending)
        return True

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            console.print(message, style="yellow")


def can_submit_groups(executor: Any) -> bool:
    """Returns whether this is the SLURM executor, without the options that need its own job names and job steps."""
    if type(executor).__module__ != "snakemake_executor_plugin_slurm":
        return False
    settings, is_immediate = executor.executor_settings, executor.workflow.remote_execution_settings.immediate_submit
    return not (settings.array_jobs or settings.efficiency_report or is_immediate)


@cache
def adapt_slurm_plugin() -> None:
    """Makes the executor's module name a group's job, and keep `SLURM_CONF`. Call this before the executor exists."""
    import snakemake_executor_plugin_slurm as plugin

    submit_command, delete_environment = plugin.get_submit_command, plugin.delete_slurm_environment

    def get_submit_command(job: Any, params: dict[str, Any], settings: Any, **others: Any) -> Any:
        if isinstance(job, GroupSubmission):
            params = params | {"run_uuid": "_".join(filter(None, [settings.jobname_prefix, job.request.name]))}
        return submit_command(job, params, settings=settings, **others)

    def delete_slurm_environment() -> None:
        kept = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF")}
        delete_environment()
        os.environ.update(kept)

    plugin.get_submit_command, plugin.delete_slurm_environment = get_submit_command, delete_slurm_environment


def _read_tail(log: Path) -> str:
    if not log.exists():  # the job never started
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")
