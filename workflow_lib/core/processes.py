"""Knowing whether a process lives, and setting up a worker."""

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
    """A process, described so that another one, on any node, can tell whether it is gone."""

    host: str
    pid: int
    started: float
    job: str | None
    job_started: str | None

    @classmethod
    def for_current_process(cls, slurm_job_id: str | None) -> Self:
        return cls(
            host=socket.gethostname(),
            pid=os.getpid(),
            started=_start_time(psutil.Process()),
            job=slurm_job_id,
            job_started=slurm.job_start_time(slurm_job_id) if slurm_job_id else None,
        )

    def is_known_dead(self) -> bool:
        """True only when that is known: a process on another host, outside SLURM, may live."""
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
    """As SLURM knows it, in a job."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _start_time(process: psutil.Process) -> float:
    """Since boot, so that setting the clock does not make a live process look like a new one."""
    return process.create_time() - psutil.boot_time()


def exit_with_parent(parent_pid: int) -> None:
    """A killed launcher must not leave ranks or workers running, even if it died while they started."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="exit-with-parent", daemon=True).start()
