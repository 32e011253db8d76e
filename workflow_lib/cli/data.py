"""`shardline validate` and `shardline score`."""

from pathlib import Path
from typing import Annotated

import typer

from workflow_lib.cli.common import (
    AsJson,
    Encoding,
    Scheme,
    TagColumn,
    WordColumn,
    dataset_settings,
    out,
    print_json,
    print_table,
)
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import visible_files
from workflow_lib.core.findings import Findings
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.conll.pairing import pair_files
from workflow_lib.formats.reading import validate_raw
from workflow_lib.scoring.entities import score_entities
from workflow_lib.shards.validation import validate_shards


def validate(
    path: Annotated[Path, typer.Argument(help="A raw file, or a folder of shards.")],
    format: Annotated[str | None, typer.Option(help="Of raw files; conll by default.", show_default=False)] = None,
    encoding: Encoding = None,
    scheme: Scheme = None,
    word_column: WordColumn = None,
    tag_column: TagColumn = None,
    as_json: AsJson = False,
) -> None:
    """Check a raw file or a folder of shards, and count what it holds."""
    if not path.exists():
        raise ShardlineError(f"There is no file or folder {path}.")
    if format is None and (path.is_dir() or path.suffix == ".tar"):
        report = validate_shards(path)
    else:
        options = {
            "encoding": encoding,
            "scheme": scheme,
            "word_column": word_column,
            "tag_column": tag_column,
        }
        settings = dataset_settings(format or "conll", **options)
        if not (files := visible_files(path) if path.is_dir() else [path]):
            raise ShardlineError(f"The folder {path} is empty.")
        report = validate_raw(settings, files)

    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        for note in report.notes:
            out.print(note)
        out.print(report.totals())
        if report.labels:
            out.print("labels: " + ", ".join(f"{label} {count:,}" for label, count in report.labels.items()))
        for warning in report.warnings:
            out.print(f"Warning: {warning}", style="yellow")
        for error in report.errors:
            out.print(f"Error: {error}", style="red")
        out.print("Not valid." if report.errors else "Valid.", style="bold")
    raise typer.Exit(bool(report.errors))


def score(
    gold: Annotated[Path, typer.Argument(help="A CoNLL file with the right tags.")],
    predicted: Annotated[Path, typer.Argument(help="The same words, with a system's tags.")],
    encoding: Encoding = None,
    scheme: Scheme = None,
    word_column: WordColumn = None,
    tag_column: TagColumn = None,
    as_json: AsJson = False,
) -> None:
    """Entity-level precision, recall and F1: lenient (as conlleval) and strict."""
    settings = dataset_settings(
        "conll", encoding=encoding, scheme=scheme, word_column=word_column, tag_column=tag_column
    )
    assert isinstance(settings, ConllSettings)
    warnings = Findings()
    scores = score_entities(pair_files(gold, predicted, settings, warnings))
    for warning in warnings.of("warning"):
        console.print(f"Warning: {warning}", style="yellow")
    if as_json:
        print_json(scores)
        return
    rows = []
    for mode, total in scores.items():
        for name, row in {
            mode: total,
            **{f"  {label}": row for label, row in total["by_type"].items()},
        }.items():
            rows.append(
                [
                    name,
                    *(f"{100 * row[key]:.2f}" for key in ("precision", "recall", "f1")),
                    f"{row['support']:,}",
                ]
            )
    print_table(["", "precision", "recall", "F1", "support"], rows)
