"""Tells whether a recorded process is still alive, and ends a worker when its parent dies."""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Self

import psutil

from workflow_lib.core import slurm
from workflow_lib.core.settings import VersionedModel


class ProcessIdentity(VersionedModel):
    """Identifies a process, so that another process on any node can tell whether it has died."""

    host: str
    """The name from `socket.gethostname`, which may differ from SLURM's name for the node in `host_name`."""
    pid: int
    started: float
    """The start time in seconds since boot, which tells the process from a later one with the same pid."""
    job: str | None
    """The id of the SLURM job that the process runs in, if any."""
    job_started: str | None
    """The start time of that job in Unix seconds, which changes when the job is requeued. It is None outside a job."""

    @classmethod
    def for_current_process(cls, slurm_job_id: str | None) -> Self:
        """Returns the identity of the calling process."""
        host, started = socket.gethostname(), _start_time(psutil.Process())
        job_started = slurm.job_start_time(slurm_job_id) if slurm_job_id else None
        return cls(host=host, pid=os.getpid(), started=started, job=slurm_job_id, job_started=job_started)

    def is_known_dead(self) -> bool:
        """Returns True only if the process has certainly ended. One on another host, outside SLURM, may be alive."""
        if self.job:
            with suppress(slurm.SlurmError):
                if slurm.job_start_time(self.job) != self.job_started:
                    return True
        if self.host != socket.gethostname():
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(_start_time(process) - self.started) > 1
        except psutil.NoSuchProcess:
            return True

    def __str__(self) -> str:
        process = f"process {self.pid} on {self.host}"
        return f"SLURM job {self.job} ({process})" if self.job else process


def host_name() -> str:
    """Returns this node's name. Inside a SLURM job, that is the name that SLURM uses."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _start_time(process: psutil.Process) -> float:
    """Returns seconds since boot, so that setting the clock does not make a live process look like a new one."""
    return process.create_time() - psutil.boot_time()


def kill_process_tree(pid: int) -> None:
    """Kills a process and all its descendants."""
    parent = psutil.Process(pid)
    for member in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def exit_with_parent(parent_pid: int) -> None:
    """Starts a thread that ends this process once `parent_pid` is no longer its parent.

    A killed launcher must not leave ranks or workers running, even if it died while they were starting.
    """

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="exit-with-parent", daemon=True).start()
