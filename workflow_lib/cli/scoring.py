"""`shardline score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from workflow_lib.cli.common import AsJson, out, print_json, print_table
from workflow_lib.cli.reading import Encoding, Format, GroupBy, Options, Scheme, TagColumn, WordColumn, dataset_settings
from workflow_lib.core.console import console
from workflow_lib.core.units import plural
from workflow_lib.formats.pairing import pair_files, read_file, read_prediction
from workflow_lib.scoring.entities import (
    EXACT_MODES,
    Pair,
    check_types,
    compare_entities,
    entity_warnings,
    score_entities,
    types_in,
)

SCORED_AS_MISTAKES = ("ill-formed entity",)
"""In a system's file these are what strict scoring is for, and no reason to warn."""


def score(
    gold: Annotated[Path, typer.Argument(help="The right entities: CoNLL, span JSONL, or any other format.")],
    predicted: Annotated[Path, typer.Argument(help="The same sentences, with a system's entities.")],
    against: Annotated[
        Path | None, typer.Option(help="A second system's file, for a paired test.", show_default=False)
    ] = None,
    group_by: GroupBy = None,
    format: Format = None,
    encoding: Encoding = None,
    scheme: Scheme = None,
    word_column: WordColumn = None,
    tag_column: TagColumn = None,
    options: Options = None,
    predicted_options: Annotated[
        list[str] | None,
        typer.Option("--set-predicted", help="As --set, for the systems' files: tag_column=3.", show_default=False),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Entity-level precision, recall and F1: lenient (as conlleval), strict and by overlap.

    The options for reading are for GOLD, which may also be a split's folder of shards.
    """
    named = {"encoding": encoding, "scheme": scheme, "word_column": word_column, "tag_column": tag_column}
    expected = read_file(gold, dataset_settings(gold, format, options, group_by=group_by, **named)).checked()
    files = [expected]

    def pairs(path: Path) -> list[Pair]:
        settings = dataset_settings(path, None, predicted_options).model_copy(update={"labels": None})
        found = read_prediction(path, settings, expected)
        files.append(found.checked(f"To set a key for {path}, give --set-predicted KEY=VALUE."))
        paired = pair_files(expected, found)
        check_types(*(types := types_in(paired)), f"those in {path}")
        for warning in entity_warnings(*types):
            console.print(f"Warning: {path}: {warning}", style="yellow")
        return paired

    ours = pairs(predicted)
    scores = score_entities(ours)
    if against:
        scores["against"] = {mode: test.model_dump() for mode, test in compare_entities(ours, pairs(against)).items()}
    for file in files:
        for note in file.notes:
            console.print(note, style="dim")
        for warning in file.findings.of("warning"):
            if file is expected or warning.kind not in SCORED_AS_MISTAKES:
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
            rows.append([name, *shares, f"{row['support']:,}", _range(row.get("f1_interval"), "")])
    print_table(["", "precision", "recall", "F1", "support", "95% interval"], rows)
    out.print(f"Intervals are by a bootstrap over {plural(scores['bootstrap']['units'], unit)}.", style="dim")
    for mode, test in scores.get("against", {}).items():
        interval = f" ({_range(test['interval'], '+')})" if test["interval"] else ""
        out.print(
            f"{mode} F1 less the other system's: {100 * test['difference']:+.2f}{interval}, p = {test['p_value']:.4f}"
        )


def _range(bounds: list[float] | None, sign: str) -> str:
    return " to ".join(f"{100 * bound:{sign}.2f}" for bound in bounds or ())
