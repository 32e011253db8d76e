"""Picks up after a controlling `snakemake` that was killed."""

import atexit
from pathlib import Path

from workflow_lib.config.snapshot import STATE_DIR
from workflow_lib.controller.snakemake_internals import JOB_COMMENT_PREFIX, LOCKS
from workflow_lib.core import slurm
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir, remove_folder
from workflow_lib.core.processes import ProcessIdentity
from workflow_lib.core.settings import VersionedModel

CONTROLLERS_DIR = STATE_DIR / "controllers"


class ControllerRecord(VersionedModel):
    process: ProcessIdentity
    submits: bool
    snapshot: Path


def read_controller_records() -> dict[Path, ControllerRecord]:
    """Those that run, or were killed and may have left jobs."""
    return {path: ControllerRecord.read(path) for path in list_dir(CONTROLLERS_DIR) if path.suffix == ".json"}


def register_controller(slurm_job: str | None, submits: bool, snapshot: Path) -> None:
    """Leaves a record that only a kill fails to remove."""
    me = ProcessIdentity.for_current_process(slurm_job)
    path = CONTROLLERS_DIR / f"{me.host}-{me.pid}.json"
    ControllerRecord(process=me, submits=submits, snapshot=snapshot).write(path)
    atexit.register(path.unlink, missing_ok=True)


def list_workflow_jobs() -> list[slurm.SlurmJob]:
    """The live jobs that a Snakemake in this folder submitted."""
    here = Path.cwd().resolve()
    jobs = (job for job in slurm.list_active_jobs() if job.comment.startswith(JOB_COMMENT_PREFIX))
    return [job for job in jobs if job.workdir.resolve() == here]


def clear_stale_lock() -> None:
    """Clears a dead controller's lock, once none of its jobs could still write."""
    recorded = read_controller_records()
    owners = [controller.process for controller in recorded.values()]
    if not owners:
        return
    if alive := [owner for owner in owners if not owner.is_known_dead()]:
        if list_dir(LOCKS):
            console.print(
                f"This folder is in use by snakemake, {alive[0]}. "
                "If that is gone, check `squeue --me` for its jobs, then run `snakemake --unlock`.",
                style="yellow",
            )
            return
    elif any(controller.submits for controller in recorded.values()) and (jobs := list_workflow_jobs()):
        ids = " ".join(job.id for job in jobs)
        raise ShardlineError(
            f"The last snakemake here ({owners[0]}) was killed, and these jobs of it still run:\n"
            + "".join(f"  {job.id}  {job.state.lower()}  {job.comment}\n" for job in jobs)
            + "Nothing is lost. To go on, do one of these:\n"
            "  - run `shardline submit`, which waits for them and then carries on by itself;\n"
            "  - wait for them, and run this command again;\n"
            f"  - end them with `scancel {ids}` (a training saves first), and run this command again."
        )
    else:
        console.print("The last snakemake here was killed. Clearing its lock and going on.", style="yellow")
        remove_folder(LOCKS)
    for path in recorded:
        path.unlink(missing_ok=True)
