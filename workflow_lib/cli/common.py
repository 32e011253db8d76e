"""What the commands share: options, and ways to print."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from rich.console import Console
from rich.table import Table

from workflow_lib.formats.base import FORMATS, DatasetSettings

out = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)

ConfigFiles = Annotated[
    list[Path] | None,
    typer.Option("--configfile", help="In place of config/config.yaml.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
Encoding = Annotated[str | None, typer.Option(help="The text encoding, if not UTF-8.", show_default=False)]
Scheme = Annotated[str | None, typer.Option(help="The tag scheme. Detected by default.", show_default=False)]
TagColumn = Annotated[int | None, typer.Option(help="Counted from 1. Detected by default.", show_default=False)]
WordColumn = Annotated[int | None, typer.Option(help="Counted from 1. Detected by default.", show_default=False)]


def dataset_settings(format: str, **options: Any) -> DatasetSettings:
    """Settings for reading files outside any config. A bad option is wrong usage."""
    given = {key: value for key, value in options.items() if value is not None}
    try:
        settings: DatasetSettings = FORMATS.parse({"format": format, "splits": {"given": "."}, **given})
    except ValidationError as error:
        problem = error.errors()[0]
        option = f"--{str(problem['loc'][0]).replace('_', '-')}"
        raise typer.BadParameter(problem["msg"].removeprefix("Value error, "), param_hint=option) from None
    return settings


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, ensure_ascii=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="right" if number else "left")
    for row in rows:
        table.add_row(*row)
    out.print(table)
