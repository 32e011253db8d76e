"""Puts the commands together. Exit 0 is fine, 1 a problem found, 2 wrong usage."""

import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from workflow_lib.cli import auditing, configs, data, housekeeping, migrating, predicting, project, runs, scoring
from workflow_lib.core.console import console, log_to_console
from workflow_lib.core.errors import ShardlineError, format_error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(project.init)
app.command()(configs.check)
app.command()(configs.options)
app.command()(migrating.migrate)
app.command()(data.validate)
app.command()(scoring.score)
app.command()(predicting.predict)
app.command()(runs.peek)
app.command()(runs.trial)
app.command()(housekeeping.status)
app.command()(auditing.audit)
app.command()(auditing.diff)
app.command()(housekeeping.gc)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(project.submit)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shardline {metadata.version('shardline')}")
        raise typer.Exit


@app.callback()
def shardline(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tools around the workflow. The workflow itself is `snakemake --cores 2`, or `snakemake --profile slurm`."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # batch jobs often have an ASCII locale
        sys.stdout.reconfigure(encoding="utf-8")
    log_to_console()
    try:
        app()
    except (ShardlineError, OSError, MemoryError) as error:
        console.print(f"Error: {format_error(error)}", style="bold red")
        sys.exit(1)
