"""Defines the options and the printing helpers that the commands share."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

stdout = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
"""Prints a command's results to standard output, without Rich's markup or highlighting."""

CheckpointArgument = Annotated[str, Argument(help="A run, an identity, or the folder of a model or checkpoint.")]
ConfigFilesOption = Annotated[list[Path] | None, Option("--configfile", help="Read this, not config/config.yaml.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]


def print_json(value: Any) -> None:
    """Prints a value to standard output as indented JSON."""
    print(json.dumps(value, indent=1, ensure_ascii=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], align_right: bool = True) -> None:
    """Prints a table without borders. With `align_right`, all columns but the first are aligned right, for numbers."""
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="right" if number and align_right else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    stdout.print(table)


STATUS_COLOURS = {"pass": "green", "fail": "red", "not run": "yellow", "error": "bold red", "warning": "yellow"}
"""Maps the result of a check, or the severity of a problem, to its Rich style."""
