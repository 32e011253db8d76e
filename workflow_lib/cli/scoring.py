"""`shardline score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from workflow_lib.cli.common import JsonOption, print_json, print_table, stdout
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
from workflow_lib.core.console import console
from workflow_lib.core.formatting import format_count
from workflow_lib.formats.pairing import pair_sentences, read_entity_file, read_prediction_file
from workflow_lib.scoring.entities import (
    EXACT_MODES,
    EntityPrediction,
    check_entity_types_overlap,
    collect_entity_types,
    compare_entity_predictions,
    compute_entity_metrics,
    entity_warnings,
)

IGNORED_PREDICTION_WARNINGS = ("ill-formed entity",)
"""In a system's file these are what strict scoring is for, and no reason to warn."""


def score(
    gold: Annotated[Path, typer.Argument(help="The right entities: CoNLL, span JSONL, or any other format.")],
    predicted: Annotated[Path, typer.Argument(help="The same sentences, with a system's entities.")],
    against: Annotated[
        Path | None, typer.Option(help="A second system's file, for a paired test.", show_default=False)
    ] = None,
    group_by: GroupByOption = None,
    format: FormatOption = None,
    encoding: EncodingOption = None,
    scheme: SchemeOption = None,
    word_column: WordColumnOption = None,
    tag_column: TagColumnOption = None,
    options: OverridesOption = None,
    predicted_options: Annotated[
        list[str] | None,
        typer.Option("--set-predicted", help="As --set, for the systems' files: tag_column=3.", show_default=False),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Entity-level precision, recall and F1: lenient (as conlleval), strict and by overlap.

    The options for reading are for GOLD, which may also be a split's folder of shards.
    """
    named = {"encoding": encoding, "scheme": scheme, "word_column": word_column, "tag_column": tag_column}
    expected = read_entity_file(
        gold, build_dataset_settings(gold, format, options, group_by=group_by, **named)
    ).raise_on_errors()
    files = [expected]

    def pairs(path: Path) -> list[EntityPrediction]:
        settings = build_dataset_settings(path, None, predicted_options).model_copy(update={"labels": None})
        found = read_prediction_file(path, settings, expected)
        files.append(found.raise_on_errors(f"To set a key for {path}, give --set-predicted KEY=VALUE."))
        paired = pair_sentences(expected, found)
        check_entity_types_overlap(*(types := collect_entity_types(paired)), f"those in {path}")
        for warning in entity_warnings(*types):
            console.print(f"Warning: {path}: {warning}", style="yellow")
        return paired

    ours = pairs(predicted)
    scores = compute_entity_metrics(ours)
    if against:
        scores["against"] = {
            mode: test.model_dump() for mode, test in compare_entity_predictions(ours, pairs(against)).items()
        }
    for file in files:
        for note in file.notes:
            console.print(note, style="dim")
        for warning in file.findings.with_severity("warning"):
            if file is expected or warning.kind not in IGNORED_PREDICTION_WARNINGS:
                console.print(f"Warning: {warning}", style="yellow")
    if as_json:
        print_json(scores)
    else:
        _print_scores(scores, group_by or scores["bootstrap"]["unit"])


def _print_scores(scores: dict[str, Any], unit: str) -> None:
    rows = []
    for mode in (*EXACT_MODES, "overlap"):
        total = scores[mode]
        types = {**total["by_type"], "macro average": total["macro"]} if mode in EXACT_MODES else {}
        for name, row in [(mode, total), *((f"  {label}", row) for label, row in types.items())]:
            shares = (f"{100 * row[key]:.2f}" for key in ("precision", "recall", "f1"))
            rows.append([name, *shares, f"{row['support']:,}", _format_interval(row.get("f1_interval"), "")])
    print_table(["", "precision", "recall", "F1", "support", "95% interval"], rows)
    stdout.print(f"Intervals are by a bootstrap over {format_count(scores['bootstrap']['units'], unit)}.", style="dim")
    for mode, test in scores.get("against", {}).items():
        interval = f" ({_format_interval(test['interval'], '+')})" if test["interval"] else ""
        stdout.print(
            f"{mode} F1 less the other system's: {100 * test['difference']:+.2f}{interval}, p = {test['p_value']:.4f}"
        )


def _format_interval(bounds: list[float] | None, sign: str) -> str:
    return " to ".join(f"{100 * bound:{sign}.2f}" for bound in bounds or ())
