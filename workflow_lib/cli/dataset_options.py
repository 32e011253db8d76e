"""The options that say how raw files are read outside any config."""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from workflow_lib.config.yaml_documents import parse_yaml_value
from workflow_lib.core.nested_dicts import unflatten_dict
from workflow_lib.formats.base import FORMATS, DatasetSettings
from workflow_lib.formats.detection import guess_format


def _option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, show_default=False)


FormatOption = Annotated[
    str | None, _option("Such as conll, jsonl, csv, text or sharegpt. By default, what the files look like.")
]
EncodingOption = Annotated[str | None, _option("The text encoding, if not UTF-8.")]
SchemeOption = Annotated[str | None, _option("The tag scheme. Detected by default.")]
TagColumnOption = Annotated[int | None, _option("Counted from 1. Detected by default.")]
WordColumnOption = Annotated[int | None, _option("Counted from 1. Detected by default.")]
GroupByOption = Annotated[str | None, _option("`document`, or a field such as a patient id.")]
OverridesOption = Annotated[list[str] | None, _option("Any other key of a dataset, such as fields.text=body.", "--set")]


def build_dataset_settings(
    path: Path, format: str | None, overrides: list[str] | None, **named: Any
) -> DatasetSettings:
    """A bad option is wrong usage."""
    format = format or guess_format(path)
    given = {key: value for key, value in named.items() if value is not None}
    given |= unflatten_dict(dict(map(_parse_override, overrides or ())))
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


def _parse_override(option: str) -> tuple[str, Any]:
    key, has_value, value = option.partition("=")
    if not has_value:
        raise typer.BadParameter(f"'{option}' is not KEY=VALUE, with the value as in a config.", param_hint="--set")
    return key.strip(), parse_yaml_value(value)
