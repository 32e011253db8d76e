"""Assembles the `shardline` command. Its exit status is 0 for success, 1 for a problem found, and 2 for wrong usage."""

import io
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from workflow_lib.cli import (
    auditing,
    configs,
    exporting,
    housekeeping,
    migrating,
    predicting,
    project,
    runs,
    scoring,
    status,
    tracking,
    validate,
)
from workflow_lib.core.console import exit_on_user_error, log_to_console

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
"""The Typer application that has all commands."""
_COMMANDS: list[Callable[..., None]] = [project.init, configs.check, configs.options, migrating.migrate]
_COMMANDS += [validate.validate, scoring.score, predicting.predict, exporting.export, runs.peek, runs.trial]
_COMMANDS += [status.status, tracking.track, auditing.audit, auditing.diff, housekeeping.gc]
for command in _COMMANDS:
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(project.submit)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shardline {metadata.version('shardline')}")
        raise typer.Exit


@app.callback()
def shardline(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Check, inspect and clean up a Shardline project. Run the workflow itself with `snakemake`.

    On this machine, that is `snakemake --cores 2`. On a cluster, it is `snakemake --profile slurm`.
    """


def main() -> None:
    """Runs the `shardline` command, and prints a user's mistake without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # batch jobs often have an ASCII locale
        sys.stdout.reconfigure(encoding="utf-8")
    log_to_console()
    with exit_on_user_error():
        app()
