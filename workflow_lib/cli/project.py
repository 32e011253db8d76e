"""Implements `shardline init` and `shardline submit`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from workflow_lib.cli.common import ConfigFilesOption, stdout
from workflow_lib.config.snapshot import ConfigSnapshot, DigestCache
from workflow_lib.controller import controller_job
from workflow_lib.controller.project import create_project


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Make a project folder with a config, sample data and the slurm profile."""
    create_project(folder)
    stdout.print(
        f"Made a project in {folder.absolute()}. Next:\n\n"
        f"  cd {shlex.quote(str(folder))}\n"
        "  snakemake --cores 2          # trains and scores the sample, on this machine\n"
        "  snakemake --profile slurm    # on a cluster, once slurm/cluster.yaml is filled in\n\n"
        "Your own data and runs go in config/config.yaml."
    )


def submit(context: typer.Context, configfile: ConfigFilesOption = None) -> None:
    """Run `snakemake --profile slurm` as a SLURM job that outlives its time limit. Other arguments go to Snakemake."""
    digests = DigestCache()
    snapshot = ConfigSnapshot.from_files(configfile or [], digests)  # a missing file shows now, not after the queue
    digests.save()
    files = ["--configfile", *map(str, configfile)] if configfile else []
    job = controller_job.submit_controller(snapshot.config.cluster, [*context.args, *files])
    stdout.print(
        f"Submitted the controller as job {job}.\n"
        f"  follow it:  tail -f {controller_job.CONTROLLER_LOG}\n"
        f"  stop it:    scancel {job}    (after a handover, the log names the new job)"
    )
