"""`shardline validate`."""

import os
from pathlib import Path
from typing import Annotated, cast

import typer

from workflow_lib.cli.common import JsonOption, print_json, stdout
from workflow_lib.cli.dataset_options import (
    EncodingOption,
    FormatOption,
    GroupByOption,
    OverridesOption,
    SchemeOption,
    TagColumnOption,
    WordColumnOption,
    build_dataset_settings,
)
from workflow_lib.formats.entities import TagSettings
from workflow_lib.formats.split_reader import validate_raw_source
from workflow_lib.formats.webdataset import WebDatasetSettings
from workflow_lib.formats.webdataset.validation import validate_tars
from workflow_lib.shards.validation import ValidationReport, find_manifest_folders, validate_shards
from workflow_lib.tagging.schemes import SCHEMES, infer_scheme_from_labels, is_tag
from workflow_lib.tagging.spans import find_first_tag_error, tags_to_spans


def validate(
    path: Annotated[
        Path | None,
        typer.Argument(help="Raw files, a folder of shards, or a brace pattern of tars.", show_default=False),
    ] = None,
    tags: Annotated[
        str | None, typer.Option(help="In place of a path: one sequence, such as B-X,I-X,O.", show_default=False)
    ] = None,
    format: FormatOption = None,
    encoding: EncodingOption = None,
    scheme: SchemeOption = None,
    word_column: WordColumnOption = None,
    tag_column: TagColumnOption = None,
    group_by: GroupByOption = None,
    options: OverridesOption = None,
    check_images: Annotated[bool, typer.Option("--check-images", help="Decode every image whole.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Shards that are read at once.")] = min(os.cpu_count() or 1, 8),
    as_json: JsonOption = False,
) -> None:
    """Check raw files, a folder of shards or a sequence of tags, and count what it holds."""
    if tags is not None and path is None:
        _validate_tags(tags, scheme, as_json)
        return
    if path is None or tags is not None:
        raise typer.BadParameter("Give either a PATH or --tags.")
    if format is None and find_manifest_folders(path):
        report = validate_shards(path, check_images, jobs)
    else:
        columns = {"word_column": word_column, "tag_column": tag_column}
        settings = build_dataset_settings(
            path, format, options, encoding=encoding, scheme=scheme, group_by=group_by, **columns
        )
        if "check_images" in type(settings).model_fields:
            settings = settings.model_copy(update={"check_images": check_images})
        is_tars = isinstance(settings, WebDatasetSettings)
        report = (
            validate_tars(cast(WebDatasetSettings, settings), str(path), jobs)
            if is_tars
            else validate_raw_source(settings, path)
        )

    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        _print_report(report)
    raise typer.Exit(bool(report.errors))


def _print_report(report: ValidationReport) -> None:
    for note in report.notes:
        stdout.print(note)
    stdout.print(report.format_totals())
    if report.labels:
        stdout.print("labels: " + ", ".join(f"{label} {count:,}" for label, count in report.labels.items()))
    for warning in report.warnings:
        stdout.print(f"Warning: {warning}", style="yellow")
    for error in report.errors:
        stdout.print(f"Error: {error}", style="red")
    stdout.print("Not valid." if report.errors else "Valid.", style="bold")


def _validate_tags(listed: str, given_scheme: str | None, as_json: bool) -> None:
    tags = [tag.strip() for tag in listed.split(",")] if "," in listed else listed.split() or [""]
    settings = build_dataset_settings(Path(), "conll", None, scheme=given_scheme)
    assert isinstance(settings, TagSettings)
    scheme = SCHEMES[settings.scheme] if settings.scheme else infer_scheme_from_labels(["B-X", *filter(is_tag, tags)])
    fault = find_first_tag_error(tags, scheme)
    spans = [] if fault else [span._asdict() for span in tags_to_spans(tags)]
    if as_json:
        errors = [{"position": fault[0], "message": fault[1]}] if fault else []
        print_json({"scheme": scheme.name, "tags": tags, "spans": spans, "errors": errors})
    elif fault:
        stdout.print(f"Error: position {fault[0]} (from 0): {fault[1]} For another scheme, give --scheme.", style="red")
    else:
        stdout.print(f"Valid {scheme.name}. Spans, from 0 with the end left out:" if spans else "Valid, with no spans.")
        for span in spans:
            stdout.print("  {label} {start} {end}".format(**span))
    raise typer.Exit(bool(fault))
