"""Changes how Snakemake's SLURM executor submits and follows the jobs of Shardline's rules. Other rules are unchanged.

The executor has no settings for any of this, so its methods are replaced. pyproject.toml pins its minor version.

- It names all jobs by one UUID, by which it finds them. Here a job is found by its id, and named for its run and stage.
- It waits for ever for a job that was pre-empted without a requeue, or that SLURM has purged between two polls.
- It polls more and more slowly, up to every 180 seconds.
- It runs each job through a second Snakemake and `srun`, which drop `SLURM_CONF`, `SLURM_TMPDIR` and nearly every other
  `SLURM_` variable. It also deletes `SLURM_CONF` if the controller itself is a job.
"""

import os
import shlex
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

from workflow_lib.controller.resubmission import Ending, classify_ending
from workflow_lib.core import slurm
from workflow_lib.core.console import console
from workflow_lib.core.files import list_dir

LOG_TAIL_BYTES = 100_000
"""How much of the end of a job's SLURM log is searched for why the job ended."""
_BLOCKING_REASONS = ("PartitionTimeLimit", "PartitionNodeLimit", "PerJob", "PerNode", "NotAllowed", "Invalid")
"""Parts of the reasons that SLURM gives for a job that asks for more than it may ever have."""

OnFailure = Callable[[Any, Ending], bool]
"""Takes a Snakemake job that has failed and how it ended, and returns whether the job will be submitted again."""


def adapt_slurm_executor(stages: Mapping[str, str], on_failure: OnFailure) -> None:
    """Patches the executor for the rules in `stages`, which maps each rule's name to its stage."""
    import snakemake_executor_plugin_slurm as plugin

    executor_class, poller = plugin.Executor, _Poller(on_failure)
    submit_command, delete_environment = plugin.get_submit_command, plugin.delete_slurm_environment
    format_job, check_jobs = executor_class.format_job_exec, executor_class.check_active_jobs

    def is_adapted(job: Any, settings: Any) -> bool:
        """The executor's job arrays and its efficiency report need its own names and job steps."""
        return job.name in stages and not (settings.array_jobs or settings.efficiency_report)

    def get_submit_command(job: Any, params: dict[str, Any], settings: Any, **others: Any) -> Any:
        if is_adapted(job, settings):
            name = name_job(stages[job.name], dict(job.wildcards.items()))
            params = params | {"run_uuid": "_".join(filter(None, [settings.jobname_prefix, name]))}
        return submit_command(job, params, settings=settings, **others)

    def format_job_exec(executor: Any, job: Any) -> str:
        command: str = format_job(executor, job)
        if not is_adapted(job, executor.executor_settings):
            return command
        command, marker = command.replace(executor.additional_general_args(), ""), _success_marker(executor, job)
        # SLURM kills what is left of a job once its script has exited, so the script must outlive TERM.
        return f"trap : TERM; {command} && touch {shlex.quote(str(marker))}"

    async def check_active_jobs(executor: Any, active: list[Any]) -> AsyncIterator[Any]:
        settings = executor.executor_settings
        async for info in check_jobs(executor, [info for info in active if not is_adapted(info.job, settings)]):
            yield info
        if adapted := [info for info in active if is_adapted(info.job, settings)]:
            for info in poller.poll(executor, adapted):
                yield info
            executor.next_seconds_between_status_checks = settings.init_seconds_before_status_checks

    def delete_slurm_environment() -> None:
        kept = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF")}
        delete_environment()
        os.environ.update(kept)

    plugin.get_submit_command, plugin.delete_slurm_environment = get_submit_command, delete_slurm_environment
    executor_class.format_job_exec, executor_class.check_active_jobs = format_job_exec, check_active_jobs


def name_job(stage: str, wildcards: Mapping[str, str]) -> str:
    """Returns a job's name in the queue, such as `tagger:train` or `news:convert:train.0`."""
    subject, *details = (wildcards[name] for name in ("run", "dataset", "split", "part") if name in wildcards)
    return ":".join(filter(None, [subject, stage, ".".join(details)]))


def _success_marker(executor: Any, job: Any) -> Path:
    """Returns the file that a job creates if it succeeds, which still tells so once SLURM has forgotten the job."""
    return Path(executor.tmpdir, f"{job.jobid}.{job.attempt}.succeeded")


class _Poller:
    """Asks `squeue` about submitted jobs, and reports those that have ended to Snakemake."""

    def __init__(self, on_failure: OnFailure) -> None:
        self._on_failure = on_failure
        self._missing_since: dict[str, float] = {}
        self._warnings: set[str] = set()

    def poll(self, executor: Any, active: list[Any]) -> list[Any]:
        """Returns those of the executor's `SubmittedJobInfo`s whose jobs have not ended."""
        try:
            listed = {job.id: job for job in slurm.list_jobs(with_ended=True)}
        except slurm.SlurmError as error:  # a busy slurmctld must not end a week-long workflow
            self._warn_once(f"The jobs cannot be checked for now: {error}")
            return active
        return [info for info in active if not self._report_if_ended(executor, info, listed.get(info.external_jobid))]

    def _report_if_ended(self, executor: Any, info: Any, job: slurm.SlurmJob | None) -> bool:
        if job and job.state not in slurm.END_STATES:
            if job.state == "PENDING" and any(reason in job.reason for reason in _BLOCKING_REASONS):
                self._warn_once(f"SLURM may never start job {job.id} ({job.name}): {job.reason}. See cluster.yaml.")
            return False
        log, marker = info.aux["slurm_logfile"], _success_marker(executor, info.job)
        # Unlike a test for the file, a listing refreshes what an NFS client remembers of the folder.
        if job.state == "COMPLETED" if job else marker in list_dir(marker.parent):
            if not executor.executor_settings.keep_successful_logs:
                log.unlink(missing_ok=True)
            executor.report_job_success(info)
            return True
        ending = classify_ending(job.state if job else None, _read_tail(log))
        if ending == "vanished":  # its marker or its log may be on their way
            missing_since = self._missing_since.setdefault(info.external_jobid, time.monotonic())
            if time.monotonic() - missing_since < executor.workflow.execution_settings.latency_wait:
                return False
        if self._on_failure(info.job, ending):
            executor.workflow.scheduler.error_callback(info.job)  # as below, without printing an error
        else:
            state = job.state if job else "a state that SLURM has forgotten"
            executor.report_job_error(info, f"SLURM job {info.external_jobid} ended in {state}. ", aux_logs=[str(log)])
        return True

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            console.print(message, style="yellow")


def _read_tail(log: Path) -> str:
    if not log.exists():  # the job never started
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")
