"""Implements `shardline validate`, which checks data without a config.

Shards are the WebDataset tar files that the workflow converts raw files into.
"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from workflow_lib.cli import dataset_options
from workflow_lib.cli.common import JsonOption, print_json, stdout
from workflow_lib.cli.dataset_options import build_dataset_settings
from workflow_lib.formats.entities import TagSettings
from workflow_lib.formats.split_reader import validate_raw_source
from workflow_lib.formats.webdataset import WebDatasetSettings
from workflow_lib.formats.webdataset.validation import validate_tars
from workflow_lib.shards.validation import ValidationReport, find_manifest_folders, validate_shards
from workflow_lib.tagging.schemes import SCHEMES, infer_scheme_from_labels, is_tag
from workflow_lib.tagging.spans import find_first_tag_error, tags_to_spans


def validate(
    path: Annotated[Path | None, Argument(help="Raw files, a folder of shards, or a pattern in quotes.")] = None,
    tags: Annotated[str | None, Option(help="Check one tag sequence, such as B-X,I-X,O, instead of a path.")] = None,
    format: dataset_options.FormatOption = None,
    encoding: dataset_options.EncodingOption = None,
    scheme: dataset_options.SchemeOption = None,
    word_column: dataset_options.WordColumnOption = None,
    tag_column: dataset_options.TagColumnOption = None,
    group_by: dataset_options.GroupByOption = None,
    options: dataset_options.OverridesOption = None,
    check_images: Annotated[bool, Option("--check-images", help="Decode every image, not only its header.")] = False,
    jobs: Annotated[int, Option(min=1, help="How many shards to read at once.")] = min(os.cpu_count() or 1, 8),
    as_json: JsonOption = False,
) -> None:
    """Check raw files, a folder of shards or a sequence of tags, and count the content."""
    if tags is not None and path is None:
        _validate_tags(tags, scheme, as_json)
        return
    if path is None or tags is not None:
        raise BadParameter("Give either a PATH or --tags.")
    if format is None and find_manifest_folders(path):
        report = validate_shards(path, check_images, jobs)
    else:
        flags = {"encoding": encoding, "scheme": scheme, "word_column": word_column, "tag_column": tag_column}
        settings = build_dataset_settings(path, format, options, group_by=group_by, **flags)
        # Unlike in a config, images are decoded only on request: by the flag, or by `--set check_images=true`.
        if hasattr(settings, "check_images") and (check_images or "check_images" not in settings.model_fields_set):
            settings = settings.model_copy(update={"check_images": check_images})
        if isinstance(settings, WebDatasetSettings):
            report = validate_tars(settings, str(path), jobs)
        else:
            report = validate_raw_source(settings, path)
        if format is None and not as_json:
            stdout.print(f"Read as `{settings.format}`. For another format, give --format.")
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        _print_report(report)
    raise Exit(bool(report.errors))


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


def _validate_tags(text: str, scheme_name: str | None, as_json: bool) -> None:
    tags = [tag.strip() for tag in text.split(",")] if "," in text else text.split() or [""]
    settings = build_dataset_settings(Path(), "conll", None, scheme=scheme_name)
    assert isinstance(settings, TagSettings)
    scheme = SCHEMES[settings.scheme] if settings.scheme else infer_scheme_from_labels(["B-X", *filter(is_tag, tags)])
    error = find_first_tag_error(tags, scheme)
    spans = [] if error else [span._asdict() for span in tags_to_spans(tags)]
    if as_json:
        errors = [{"position": error[0], "message": error[1]}] if error else []
        print_json({"scheme": scheme.name, "tags": tags, "spans": spans, "errors": errors})
    elif error:
        stdout.print(f"Error: position {error[0]} (from 0): {error[1]} For another scheme, give --scheme.", style="red")
    else:
        stdout.print(f"Valid {scheme.name}. Spans, from 0 with the end left out:" if spans else "Valid, with no spans.")
        for span in spans:
            stdout.print("  {label} {start} {end}".format(**span))
    raise Exit(bool(error))
