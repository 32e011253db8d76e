"""Implements `shardline init` and `shardline submit`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from workflow_lib.cli import dataset_options
from workflow_lib.cli.common import ConfigFilesOption, stdout
from workflow_lib.config.raw_inputs import MAX_QUICK_HASH_BYTES, DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller import controller_job
from workflow_lib.controller.project import create_project
from workflow_lib.controller.starter_config import build_starter_config
from workflow_lib.controller.starter_splits import assign_files
from workflow_lib.formats.detection import guess_common_format
from workflow_lib.sources.patterns import expand_pattern


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    more_files: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    files: Annotated[
        list[Path] | None, typer.Option("--from", metavar="FILE...", help="Write the config for these files.")
    ] = None,
    format: dataset_options.FormatOption = None,
    options: dataset_options.OverridesOption = None,
) -> None:
    """Make a project folder with a config, sample data and the slurm profile.

    With --from, the config trains on your own files, folders or archives, and their names say which split each is.
    """
    if not files and (more_files or format or options):
        raise typer.BadParameter("Name your files after --from, as in `shardline init DIR --from train.tsv test.tsv`.")
    # An option takes one value, so the second and later files after --from arrive as arguments.
    config = _build_config(folder, [*files, *(more_files or ())], format, options) if files else None
    create_project(folder, config)
    data = "your data" if config else "the sample"
    stdout.print(
        f"Made a project in {folder.absolute()}. Next:\n\n"
        f"  cd {shlex.quote(str(folder))}\n"
        f"  snakemake --cores 2          # trains and scores {data}, on this machine\n"
        "  snakemake --profile slurm    # on a cluster, once slurm/cluster.yaml is filled in\n\n"
        f"{'The settings are' if config else 'Your own data and runs go'} in config/config.yaml."
    )


def _build_config(folder: Path, paths: list[Path], format: str | None, options: list[str] | None) -> str:
    notes: list[str] = []
    paths = [Path(name) for path in paths for name in expand_pattern(str(path))]
    splits, given = assign_files(paths, notes), dataset_options.parse_overrides(options)
    format = (
        given.pop("format", None) or format or guess_common_format([path for each in splits.values() for path in each])
    )
    settings = dataset_options.build_dataset_settings(paths[0], format, options)
    config = build_starter_config(folder, splits, settings, given)
    stdout.print("\n".join([f"The files are read as `{format}`.", *notes, *config.notes]))
    for warning in config.warnings:
        stdout.print(f"Warning: {warning}", style="yellow")
    stdout.print()
    return config.text


def submit(context: typer.Context, configfile: ConfigFilesOption = None) -> None:
    """Run `snakemake --profile slurm` as a SLURM job that outlives its time limit. Other arguments go to Snakemake."""
    digests = DigestCache(max_bytes=MAX_QUICK_HASH_BYTES)
    snapshot = ConfigSnapshot.from_files(configfile or [], digests)  # a missing file shows now, not after the queue
    digests.save()
    files = ["--configfile", *map(str, configfile)] if configfile else []
    job = controller_job.submit_controller(snapshot.config.cluster, [*context.args, *files])
    stdout.print(
        f"Submitted the controller as job {job}.\n"
        f"  follow it:  tail -f {controller_job.CONTROLLER_LOG}\n"
        f"  stop it:    scancel {job}    (after a handover, the log names the new job)"
    )
