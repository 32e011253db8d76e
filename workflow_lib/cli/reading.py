"""The options that say how raw files are read outside any config."""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from workflow_lib.config.documents import read_value
from workflow_lib.core.nested import unflattened
from workflow_lib.formats.base import FORMATS, DatasetSettings
from workflow_lib.formats.guessing import guess_format


def _option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, show_default=False)


Format = Annotated[
    str | None, _option("Such as conll, jsonl, csv, text or sharegpt. By default, what the files look like.")
]
Encoding = Annotated[str | None, _option("The text encoding, if not UTF-8.")]
Scheme = Annotated[str | None, _option("The tag scheme. Detected by default.")]
TagColumn = Annotated[int | None, _option("Counted from 1. Detected by default.")]
WordColumn = Annotated[int | None, _option("Counted from 1. Detected by default.")]
GroupBy = Annotated[str | None, _option("`document`, or a field such as a patient id.")]
Options = Annotated[list[str] | None, _option("Any other key of a dataset, such as fields.text=body.", "--set")]


def dataset_settings(path: Path, format: str | None, options: list[str] | None, **named: Any) -> DatasetSettings:
    """A bad option is wrong usage."""
    format = format or guess_format(path)
    given = {key: value for key, value in named.items() if value is not None}
    given |= unflattened(dict(map(_pair, options or ())))
    if "divide" in given:
        why = "works only in a config. For a generated split, name its folder under results/datasets."
        raise typer.BadParameter(why, param_hint="--set divide")
    try:
        settings: DatasetSettings = FORMATS.parse({"format": format, "splits": {"given": str(path)}, **given})
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        option = f"--{key.replace('_', '-')}" if key in {*named, "format"} else f"--set {key}"
        why = (
            f"the format {format} has no such setting."
            if key in named and "unknown key" in problem["msg"]
            else problem["msg"]
        )
        raise typer.BadParameter(why.removeprefix("Value error, "), param_hint=option) from None
    return settings


def _pair(option: str) -> tuple[str, Any]:
    key, has_value, value = option.partition("=")
    if not has_value:
        raise typer.BadParameter(f"'{option}' is not KEY=VALUE, with the value as in a config.", param_hint="--set")
    return key.strip(), read_value(value)
