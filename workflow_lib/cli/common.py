"""What the commands share: options, and ways to print."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

stdout = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)

ConfigFilesOption = Annotated[
    list[Path] | None,
    typer.Option("--configfile", help="In place of config/config.yaml.", show_default=False),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, ensure_ascii=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], align_right: bool = True) -> None:
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="right" if number and align_right else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    stdout.print(table)


STATUS_COLOURS = {"pass": "green", "fail": "red", "not run": "yellow", "error": "bold red", "warning": "yellow"}
