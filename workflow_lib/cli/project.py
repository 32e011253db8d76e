"""`shardline init` and `shardline submit`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from workflow_lib.cli.common import ConfigFiles, out
from workflow_lib.config.loading import load_config
from workflow_lib.config.snapshot import DigestCache, Snapshot
from workflow_lib.controller import relay
from workflow_lib.controller.project import create_project


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Make a project folder with a config, sample data and the slurm profile."""
    create_project(folder)
    out.print(
        f"Made a project in {folder.absolute()}. Next:\n\n"
        f"  cd {shlex.quote(str(folder))}\n"
        "  snakemake --cores 2          # trains and scores the sample, on this machine\n"
        "  snakemake --profile slurm    # on a cluster, once slurm/cluster.yaml is filled in\n\n"
        "Your own data and runs go in config/config.yaml."
    )


def submit(context: typer.Context, configfile: ConfigFiles = None) -> None:
    """Run `snakemake --profile slurm` as a SLURM job that outlives its time limit. Other arguments go to Snakemake."""
    config, digests = load_config(configfile or []), DigestCache()
    Snapshot.take(config, digests)  # so that a missing file shows now, not after the queue
    digests.save()
    job = relay.submit(
        config.cluster, [*context.args, *(["--configfile", *map(str, configfile)] if configfile else [])]
    )
    out.print(
        f"Submitted the controller as job {job}.\n"
        f"  follow it:  tail -f {relay.LOG}\n"
        f"  stop it:    scancel {job}    (after a handover, the log names the new job)"
    )
