"""Records each running controller, so that the next `snakemake` can recover if a controller is killed.

A controller is the `snakemake` process that schedules the jobs. "This folder" is its working directory.
"""

import atexit
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from workflow_lib.config.raw_inputs import STATE_DIR
from workflow_lib.controller.snakemake_internals import JOB_COMMENT_PREFIX, LOCKS
from workflow_lib.core import slurm
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir, remove_folder
from workflow_lib.core.processes import ProcessIdentity
from workflow_lib.core.settings import VersionedModel
from workflow_lib.stages.jobs import Job

CONTROLLERS_DIR = STATE_DIR / "controllers"
"""The folder with one `ControllerRecord` file for each controller."""
JOBS_DIR = STATE_DIR / "jobs"
"""The folder with one `JobRecord` file for each SLURM job."""


class ControllerRecord(VersionedModel):
    """Describes a controlling `snakemake` process, in a file that exists while the process runs."""

    process: ProcessIdentity
    submits: bool
    """Whether the controller submits cluster jobs, which would outlive it."""
    snapshot: Path
    """The file of the saved config, with its input files' digests, that the controller's jobs read."""


class JobRecord(VersionedModel):
    """Says whose work a SLURM job does, in a file that exists until the controller has seen the job end."""

    runs: list[str]
    trainings: list[str]
    """Those of `runs` that the job trains."""
    datasets: list[str]
    """The datasets that the job converts, validates or encodes."""

    @classmethod
    def from_jobs(cls, jobs: Sequence[Job]) -> Self:
        """Describes a SLURM job that runs these jobs of Snakemake's."""
        return cls(
            runs=sorted({job.wildcards["run"] for job in jobs if "run" in job.wildcards}),
            trainings=[job.wildcards["run"] for job in jobs if job.stage == "train"],
            datasets=sorted({job.wildcards["dataset"] for job in jobs if "run" not in job.wildcards}),
        )


def job_record_path(job_id: str) -> Path:
    """Returns the file of a SLURM job's `JobRecord`."""
    return JOBS_DIR / f"{job_id}.json"


def read_job_record(job_id: str) -> JobRecord:
    """Returns a SLURM job's record, or an empty one for a job that has none, such as one of the user's own rules."""
    with suppress(FileNotFoundError):
        return JobRecord.read(job_record_path(job_id))
    return JobRecord(runs=[], trainings=[], datasets=[])


def read_controller_records() -> dict[Path, ControllerRecord]:
    """Returns, by file, the records of the controllers that are running, or were killed and may have left jobs."""
    return {path: ControllerRecord.read(path) for path in list_dir(CONTROLLERS_DIR) if path.suffix == ".json"}


def register_controller(slurm_job: str | None, submits: bool, snapshot: Path) -> None:
    """Writes this process's record. The record is removed at exit, so only a kill leaves it behind.

    `slurm_job` is the id of the SLURM job that the controller itself runs in, or None outside a job.
    """
    process = ProcessIdentity.for_current_process(slurm_job)
    path = CONTROLLERS_DIR / f"{process.host}-{process.pid}.json"
    ControllerRecord(process=process, submits=submits, snapshot=snapshot).write(path)
    atexit.register(path.unlink, missing_ok=True)


def list_workflow_jobs(comment_prefix: str = JOB_COMMENT_PREFIX) -> list[slurm.SlurmJob]:
    """Lists this folder's active SLURM jobs whose comment has the prefix: by default, those of Snakemake's rules."""
    jobs = (job for job in slurm.list_jobs() if job.comment.startswith(comment_prefix))
    return [job for job in jobs if job.workdir.resolve() == Path.cwd().resolve()]


def clear_stale_lock() -> None:
    """Removes the lock and the record of a killed controller. Raises `ShardlineError` while its jobs still run.

    If a controller may still be alive and holds the lock, this only prints a warning.
    """
    if not (records := read_controller_records()):
        return
    processes = [record.process for record in records.values()]
    if alive := [process for process in processes if not process.is_known_dead()]:
        if list_dir(LOCKS):
            advice = "If that process is gone, check `squeue --me` for its jobs, then run `snakemake --unlock`."
            console.print(f"This folder is in use by snakemake, {alive[0]}. {advice}", style="yellow")
            return
    elif any(record.submits for record in records.values()) and (jobs := list_workflow_jobs()):
        ids = " ".join(job.id for job in jobs)
        rows = (f"  {job.id}  {job.state.lower()}  {job.name}\n" for job in jobs)
        raise ShardlineError(
            f"The last snakemake here ({processes[0]}) was killed, but these jobs still run:\n{''.join(rows)}"
            "Nothing is lost. To go on, do one of these:\n"
            "  - run `shardline submit`, which waits for them and then carries on by itself;\n"
            "  - wait for them, and run this command again;\n"
            f"  - end them with `scancel {ids}` (a training saves first), and run this command again."
        )
    else:
        console.print("The last snakemake here was killed. Clearing its lock and going on.", style="yellow")
        remove_folder(LOCKS)
        remove_folder(JOBS_DIR)
    # `gc` needs a live controller's record. But a process on another host, outside SLURM, cannot be checked: for that
    # one, the missing lock is the user's word that it is gone.
    running = [process for process in alive if process.job or process.host == socket.gethostname()]
    for path, record in records.items():
        if record.process not in running:
            path.unlink(missing_ok=True)
