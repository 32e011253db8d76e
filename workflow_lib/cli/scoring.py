"""Implements `shardline score`, which scores any system's entities against a gold file."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from workflow_lib.cli import dataset_options
from workflow_lib.cli.common import JsonOption, print_json, print_table, stdout
from workflow_lib.cli.dataset_options import build_dataset_settings
from workflow_lib.core.console import console
from workflow_lib.core.formatting import format_count
from workflow_lib.formats.pairing import pair_sentences, read_entity_file, read_prediction_file
from workflow_lib.scoring import entities

IGNORED_PREDICTION_WARNINGS = ("ill-formed entity",)
"""These kinds of warning are hidden for a system's file, since strict scoring already leaves such entities out."""


def score(
    gold: Annotated[Path, Argument(help="The gold entities, as CoNLL, span JSONL or any other format.")],
    predicted: Annotated[Path, Argument(help="The same sentences, with a system's entities.")],
    against: Annotated[Path | None, Option(help="A second system's file, for a paired test.")] = None,
    group_by: dataset_options.GroupByOption = None,
    format: dataset_options.FormatOption = None,
    encoding: dataset_options.EncodingOption = None,
    scheme: dataset_options.SchemeOption = None,
    word_column: dataset_options.WordColumnOption = None,
    tag_column: dataset_options.TagColumnOption = None,
    options: dataset_options.OverridesOption = None,
    set_predicted: Annotated[list[str] | None, Option(help="Like --set, for the systems' files: tag_column=3.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Compute entity-level precision, recall and F1: lenient (as conlleval), strict and by overlap.

    The options for reading files apply to GOLD, which may also be a split's folder of shards.
    """
    flags = {"encoding": encoding, "scheme": scheme, "word_column": word_column, "tag_column": tag_column}
    gold_settings = build_dataset_settings(gold, format, options, group_by=group_by, **flags)
    gold_file = read_entity_file(gold, gold_settings).raise_on_errors()
    files = [gold_file]

    def pair_with_gold(path: Path) -> list[entities.EntityPrediction]:
        settings = build_dataset_settings(path, None, set_predicted).model_copy(update={"labels": None})
        system_file = read_prediction_file(path, settings, gold_file)
        files.append(system_file.raise_on_errors(f"To set a key for {path}, give --set-predicted KEY=VALUE."))
        pairs = pair_sentences(gold_file, system_file)
        types = entities.collect_entity_types(pairs)
        entities.check_entity_types_overlap(*types, f"those in {path}")
        for warning in entities.entity_warnings(*types):
            console.print(f"Warning: {path}: {warning}", style="yellow")
        return pairs

    predictions = pair_with_gold(predicted)
    scores = entities.compute_entity_metrics(predictions)
    if against:
        tests = entities.compare_entity_predictions(predictions, pair_with_gold(against))
        scores["against"] = {mode: test.model_dump() for mode, test in tests.items()}
    for file in files:
        for note in file.notes:
            console.print(note, style="dim")
        for warning in file.findings.with_severity("warning"):
            if file is gold_file or warning.kind not in IGNORED_PREDICTION_WARNINGS:
                console.print(f"Warning: {warning}", style="yellow")
    if as_json:
        print_json(scores)
    else:
        _print_scores(scores, group_by or scores["bootstrap"]["unit"])


def _print_scores(scores: dict[str, Any], unit: str) -> None:
    rows = []
    for mode in (*entities.EXACT_MODES, "overlap"):
        total = scores[mode]
        types = {**total["by_type"], "macro average": total["macro"]} if mode in entities.EXACT_MODES else {}
        for name, row in [(mode, total), *((f"  {label}", row) for label, row in types.items())]:
            shares = (f"{100 * row[key]:.2f}" for key in ("precision", "recall", "f1"))
            rows.append([name, *shares, f"{row['support']:,}", _format_interval(row.get("f1_interval"), "")])
    print_table(["", "precision", "recall", "F1", "support", "95% interval"], rows)
    stdout.print(f"Intervals are by a bootstrap over {format_count(scores['bootstrap']['units'], unit)}.", style="dim")
    for mode, test in scores.get("against", {}).items():
        interval = f" ({_format_interval(test['interval'], '+')})" if test["interval"] else ""
        difference = f"{100 * test['difference']:+.2f}{interval}"
        stdout.print(f"{mode} F1 less the other system's: {difference}, p = {test['p_value']:.4f}")


def _format_interval(bounds: list[float] | None, sign: str) -> str:
    return " to ".join(f"{100 * bound:{sign}.2f}" for bound in bounds or ())
