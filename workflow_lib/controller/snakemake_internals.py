"""Holds what reaches past Snakemake's documented interface, each with its reason. slurm_executor.py has the rest.

pyproject.toml pins Snakemake and its SLURM plugin to the minor versions that this module is tested with, by
tests/controller/test_snakemake_internals.py. Snakemake is imported inside the functions, since the CLI needs only the
constants.
"""

import logging
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import redirect_stderr
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

LOCKS = Path(".snakemake/locks")
"""Where Snakemake locks a folder. `--unlock` cannot be called from a starting workflow, so recovery deletes this."""
JOB_COMMENT_PREFIX = "rule_"
"""How the SLURM plugin starts a job's comment. It tells a workflow's jobs from the user's others."""


class WorkflowState:
    """Exposes what Shardline needs from a Snakefile's `workflow` object, whose attributes are not documented."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.is_main_process: bool = workflow.is_main_process
        """False in the Snakemake that runs inside a job."""
        self.is_cluster_job: bool = workflow.remote_exec
        """True in the Snakemake that runs inside a job on a cluster's node."""
        self.is_dry_run: bool = workflow.output_settings.dryrun
        """Whether Snakemake only lists the jobs that it would run."""
        settings = workflow.output_settings
        self.has_default_output = not (
            settings.verbose or settings.printshellcmds or settings.debug_dag or settings.quiet
        )
        """Whether no flag asks Snakemake to print more or less than usual."""
        self.is_module = not workflow.modifier.is_main_snakefile()
        """Whether another workflow includes Shardline with a `module` statement."""
        self.has_prefix: bool = workflow.modifier.modify_path("results", "output") != "results"
        """Whether the `module` statement that includes Shardline sets a `prefix`."""
        self.rule_name: Callable[[str], str] = workflow.modifier.modify_rulename
        """Returns the name of one of Shardline's rules, which a `use rule ... as` statement may change."""
        self.configfiles = list(map(Path, workflow.config_settings.configfiles))
        """The files that `--configfile` named, as they were before any `replace_configfiles`."""
        self.config_overrides: dict[str, Any] = workflow.config_settings.config
        """What `--config` sets."""
        self.uses_conda = any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)
        """Whether Snakemake was started with `--use-conda` or its equivalent."""

    def submits_jobs(self) -> bool:
        """Returns whether jobs go to a cluster. That is known only once the workflow has started."""
        return bool(self._workflow.non_local_exec)

    def will_submit_to_slurm(self) -> bool:
        """Returns whether the command line or its profile names SLURM's executor, as `workflow` learns only later."""
        if "snakemake" not in Path(sys.argv[0]).parts[-2:]:  # Snakemake's API, in another program
            return False
        from snakemake.cli import parse_args

        with redirect_stderr(StringIO()):  # it would name the profile once more
            return bool(parse_args(sys.argv[1:])[1].executor == "slurm")

    def local_cores(self) -> int:
        """Returns `--cores` in the main process of a local run. Returns 1 on a cluster, and inside any job."""
        return int(self._workflow.cores) if self._workflow.local_exec and self.is_main_process else 1

    def outputs(self) -> list[Path]:
        """Returns the outputs of all jobs in the DAG."""
        return [Path(output) for job in self._workflow.dag.jobs for output in job.output]

    def dependencies(self) -> dict[Any, list[Any]]:
        """Maps each job that has to run, or has run, to those among them that it waits for."""
        dag = self._workflow.dag
        jobs = sorted(dag.needrun_jobs(exclude_finished=False), key=lambda job: (job.rule.name, list(job.wildcards)))
        return {job: list(filter(dag.needrun, dag.dependencies[job])) for job in jobs}

    def is_submittable(self, job: Any) -> bool:
        """Returns whether a job would be submitted on its own: its rule is not local, and `--groups` leaves it out."""
        return job.rule.name not in self._workflow._localrules and job.group is None

    def failed_logs(self) -> list[Path]:
        """Returns the logs of the jobs that failed. `onerror` is given only Snakemake's own log."""
        return [Path(log) for job in self._workflow.scheduler.failed for log in job.log]

    def set_conda_base(self, folder: Path) -> None:
        """Names conda's installation. Otherwise Snakemake asks `conda` for it, even if no rule has an environment."""
        settings = self._workflow.deployment_settings
        settings.conda_base_path = settings.conda_base_path or folder

    def replace_configfiles(self, configfiles: list[Path]) -> None:
        """Sets the config files that jobs get. Otherwise a queued job would read the user's files as edited since."""
        self._workflow.config_settings.configfiles = configfiles


@cache  # patch once, however many modules include Shardline
def examine_jobs_behind_ancient_inputs() -> None:
    """Makes Snakemake check jobs that follow a rerun job only through `ancient` inputs.

    Snakemake does not examine the descendants of a job that must run, since it expects them all to rerun. But it passes
    no rerun along an `ancient` input. So a changed job behind one would be skipped, and the workflow would exit 0.
    """
    from snakemake.dag import DAG

    original = DAG.update_needrun

    async def update_needrun(dag: Any, *arguments: Any, **keywords: Any) -> None:
        dag.bfs = _descendants_that_rerun
        try:
            await original(dag, *arguments, **keywords)
        finally:
            del dag.bfs

    DAG.update_needrun = update_needrun


def _descendants_that_rerun(depending: Any, root: Any) -> Iterator[Any]:
    """Yields a job and its descendants, except those that only `ancient` inputs lead to."""
    seen, stack = {root}, [root]
    while stack:
        yield (job := stack.pop())
        for child, files in depending[job].items():
            if child not in seen and not all(file.is_ancient for file in files):
                seen.add(child)
                stack.append(child)


@cache
def quote_job_commands() -> None:
    """Fixes the quoting of the command with which Snakemake starts itself on a node.

    Snakemake leaves Python's path unquoted, which breaks at a space. It quotes other paths with `repr`, which a shell
    misreads once they hold both kinds of quotes.
    """
    from snakemake_interface_executor_plugins import utils
    from snakemake_interface_executor_plugins.executors.real import RealExecutor

    format_value, format_job = utils.format_cli_value, RealExecutor.format_job_exec

    def format_cli_value(value: Any, quote: bool = False, base64_encode: bool = False) -> str:
        if isinstance(value, str) and quote and not base64_encode and not utils.is_quoted(value):
            return shlex.quote(value)
        return str(format_value(value, quote, base64_encode))

    def format_job_exec(executor: Any, job: Any) -> str:
        start = "{} -m snakemake".format
        return str(format_job(executor, job)).replace(start(sys.executable), start(shlex.quote(sys.executable)), 1)

    utils.format_cli_value, RealExecutor.format_job_exec = format_cli_value, format_job_exec


def retry_while(should_retry: Callable[[Any], bool]) -> None:
    """Retries a failed job whenever `should_retry` is true for it, and otherwise as often as its `retries` say.

    Snakemake's `retries` is a fixed number: it would queue for GPUs again after a real error, and give up on a long
    healthy run. So this replaces the property that Snakemake reads after a failure.
    """
    from snakemake.jobs import Job

    original = Job.restart_times.fget
    Job.restart_times = property(lambda job: job.attempt if should_retry(job) else original(job))


def call_before_first_job(handler: Callable[[Any], None]) -> None:
    """Calls `handler` with Snakemake's scheduler, once the DAG is built. Unlike `onstart`, this works in a module."""
    from snakemake.scheduling.job_scheduler import JobScheduler

    original = JobScheduler.schedule

    def schedule(scheduler: Any) -> Any:
        if not (scheduler.workflow.dryrun or scheduler.workflow.execution_settings.no_hooks):
            handler(scheduler)
        return original(scheduler)

    JobScheduler.schedule = schedule


def call_after_dry_run(handler: Callable[[], None]) -> None:
    """Calls `handler` once a dry run has printed everything. Snakemake calls no handler of its own in a dry run."""
    from snakemake.workflow import Workflow

    original = Workflow.execute

    def execute(workflow: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(workflow, *arguments, **keywords)
        if workflow.dryrun:
            handler()
        return result

    Workflow.execute = execute


def intercept_jobs(
    scheduler: Any,
    filter_ready: Callable[[Collection[Any]], list[Any]],
    start: Callable[[Iterable[Any]], list[Any]],
    local_jobs: Collection[Any],
) -> None:
    """Lets `filter_ready` hold back ready jobs, and `start` take over those that it does not return.

    `local_jobs` run on this machine. Snakemake itself decides that by rule, and not by job.
    """
    from snakemake.jobs import Job

    open_jobs, run, is_local = type(scheduler).open_jobs.fget, scheduler.run, Job.is_local.fget
    type(scheduler).open_jobs = property(lambda scheduler: filter_ready(open_jobs(scheduler)))
    scheduler.run = lambda jobs, executor=None: run(start(jobs), executor)
    Job.is_local = property(lambda job: job in local_jobs or is_local(job))


def get_remote_executor(scheduler: Any) -> Any:
    """Returns the executor of the jobs that are not local."""
    return scheduler._executor


def report_job_end(scheduler: Any, job: Any, succeeded: bool) -> None:
    """Tells the scheduler that a job is over, as an executor does."""
    (scheduler.finish_callback if succeeded else scheduler.error_callback)(job)


def is_finished(job: Any) -> bool:
    """Returns whether a job that had to run has done so."""
    return bool(job.dag.finished(job))


def find_blocked_jobs(scheduler: Any) -> set[Any]:
    """Returns the jobs that have failed for good, and all that wait for them."""
    dag, failed = scheduler.workflow.dag, (job for each in scheduler.failed for job in _list_members(each))
    return set(dag.bfs(dag.depending, *failed, stop=lambda job: not dag.needrun(job)))


def _list_members(job: Any) -> Iterable[Any]:
    return job if job.is_group() else [job]


def evaluate_resources(job: Any) -> dict[str, Any]:
    """Returns a job's resources as of now, with the command line's overrides. `job.resources` may be from the start."""
    resources = job.rule.expand_resources(job.wildcards_dict, job.input, job.attempt, skip_evaluation={"tmpdir"})
    return dict(resources.items())


def make_group_job(jobs: Iterable[Any]) -> Any:
    """Returns Snakemake's `GroupJob` of these jobs, for which an executor can write the command that runs them all."""
    from snakemake.jobs import GroupJob

    members = frozenset(jobs)
    group = GroupJob("shardline", members, next(iter(members)).dag.workflow.global_resources)
    group.finalize()
    return group


def filter_terminal_output(log_filter: logging.Filter) -> None:
    """Adds a filter to what Snakemake prints. Its `--quiet` would hide errors too, and cut the log file as well."""
    from snakemake.logging import logger

    for handler in logger.handlers:
        if handler.name == "DefaultStreamHandler":
            handler.addFilter(log_filter)
