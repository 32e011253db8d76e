"""Defines the options that say how to read raw files without a config, and builds dataset settings from them."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import BadParameter, Option

from workflow_lib.config.yaml_documents import parse_yaml_value
from workflow_lib.core.nested_dicts import unflatten_dict
from workflow_lib.formats.base import FORMATS, DatasetSettings
from workflow_lib.formats.detection import guess_pattern_format

FormatOption = Annotated[str | None, Option(help="The format, such as conll, jsonl or sharegpt. Detected by default.")]
EncodingOption = Annotated[str | None, Option(help="The text encoding, if not UTF-8.")]
SchemeOption = Annotated[str | None, Option(help="The tag scheme. Detected by default.")]
TagColumnOption = Annotated[int | None, Option(help="The column of the tags, counted from 1. Detected by default.")]
WordColumnOption = Annotated[int | None, Option(help="The column of the words, counted from 1. Detected by default.")]
GroupByOption = Annotated[str | None, Option(help="Group records by `document`, or by a field such as a patient id.")]
OverridesOption = Annotated[list[str] | None, Option("--set", help="Any other dataset key: fields.text=body.")]
"""The repeatable `--set KEY=VALUE`, whose dotted keys are those of a dataset in the config."""


def build_dataset_settings(path: Path, format: str | None, options: list[str] | None, **flags: Any) -> DatasetSettings:
    """Returns the settings of a dataset whose only split, `given`, is `path`. Raises `BadParameter` for a bad option.

    A `format` of None is detected from `path`. `options` are the `KEY=VALUE` texts of `--set`, which override `flags`.
    `flags` are the other options, by their dataset key, each None if it was not given.
    """
    block = {key: value for key, value in flags.items() if value is not None}
    block |= parse_overrides(options)
    format = block.pop("format", None) or format or guess_pattern_format(str(path))
    if "divide" in block:
        why = "works only in a config. For a generated split, name its folder under results/datasets."
        raise BadParameter(why, param_hint="--set divide")
    try:
        settings: DatasetSettings = FORMATS.parse({"format": format, "splits": {"given": str(path)}, **block})
    except ValidationError as error:
        key, why = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        option = f"--{key.replace('_', '-')}" if key in {*flags, "format"} else f"--set {key}"
        if key in flags and "unknown key" in why:
            why = f"the format {format} has no such setting."
        raise BadParameter(why.removeprefix("Value error, "), param_hint=option) from None
    return settings


def parse_overrides(options: list[str] | None) -> dict[str, Any]:
    """Returns the keys of a dataset's block that the `KEY=VALUE` texts of `--set` give."""
    return unflatten_dict(dict(map(_parse_override, options or ())))


def _parse_override(option: str) -> tuple[str, Any]:
    key, has_value, value = option.partition("=")
    if not has_value:
        raise BadParameter(f"'{option}' is not KEY=VALUE, with the value as in a config.", param_hint="--set")
    return key.strip(), parse_yaml_value(value)
