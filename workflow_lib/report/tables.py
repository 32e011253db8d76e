"""Renders the leaderboards as CSV for a spreadsheet, and as LaTeX for a paper.

A leaderboard's rows are variants: runs that differ only in their seed. A leaked record is a held-out record that is
also in the training data.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from workflow_lib.core.formatting import format_score, keep_cell_as_text, scale_score
from workflow_lib.report.leaderboard import SIGNIFICANCE_LEVEL, Leaderboard, LeaderboardRow
from workflow_lib.report.results import Scores

MARK = "*"
"""Marks a score that differs from the first row's."""
_BREAKDOWN_COLUMNS = ["sweep", "variant", "split", "type", "metric", "mean", "sd"]


def render_csv(leaderboards: Sequence[Leaderboard]) -> str:
    """Returns a row for each variant and baseline, with the mean and standard deviation of every headline metric.

    A spreadsheet takes no cell for a formula, since every name from the config starts with a letter or a digit.
    """
    rows = [row for leaderboard in leaderboards for row in _iter_csv_rows(leaderboard)]
    # As objects, so that a column of integers with gaps does not become floats.
    return pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n")


def _iter_csv_rows(leaderboard: Leaderboard) -> Iterator[dict[str, object]]:
    for rank, variant in enumerate(leaderboard.rows, start=1):
        row: dict[str, object] = {"sweep": leaderboard.variants[0].sweep, "variant": variant.name}
        if rank <= len(leaderboard.variants):
            row["rank"] = rank if leaderboard.ranking_splits else None
            row |= {"seeds": len(variant.runs), "runs": " ".join(run.name for run in variant.runs)}
        for (split, metric), *stats in variant.metric_stats.itertuples(name=None):
            for name, value in zip(("mean", "sd"), stats, strict=True):
                row[f"{split} {metric} {name}"] = scale_score(metric, value)
        for split, (scores, *_) in variant.scores.items():
            metric = scores.primary_metric
            for end, bound in zip(("low", "high"), variant.get_interval(split) or (), strict=False):
                row[f"{split} {metric} {end}"] = scale_score(metric, bound)
            if scores.leaked:
                row[f"{split} leaked"] = scores.leaked
            if test := leaderboard.get_test_against_first(variant, split):
                row[f"{split} p against the first"] = test.adjusted_p
                row[f"{split} mark"] = MARK * leaderboard.is_marked(variant, split)
        yield row


def render_breakdown_csv(leaderboards: Sequence[Leaderboard]) -> str:
    """Returns a row for each variant or baseline, split, entity type or label, and metric."""
    rows = [
        [board.variants[0].sweep, row.name, split, keep_cell_as_text(label), metric]
        + [scale_score(metric, value) for value in stats]
        for board in leaderboards
        for row in board.rows
        for (split, label, metric), *stats in row.breakdown_stats.itertuples(name=None)
    ]
    return pd.DataFrame(rows, columns=_BREAKDOWN_COLUMNS).to_csv(index=False, lineterminator="\n")


def render_latex(leaderboards: Sequence[Leaderboard]) -> str:
    """Returns booktabs tables for each leaderboard: its primary metrics, and each split's F1 by type."""
    tables = (table for board in leaderboards for table in (_render_main_table(board), *_iter_breakdown_tables(board)))
    return "\n".join(["% Needs \\usepackage{booktabs}.", *tables])


def _render_main_table(leaderboard: Leaderboard) -> str:
    ranked = f", ranked on {', '.join(leaderboard.ranking_splits)}" if leaderboard.ranking_splits else ""
    comments = [f"{leaderboard.title}: mean and standard deviation over seeds{ranked}.", *leaderboard.warnings]
    if leaderboard.paired_tests:
        correction = "after Holm's correction for the tests on that split"
        comments.append(f"{MARK} differs from the first row, with p < {SIGNIFICANCE_LEVEL} {correction}.")
    columns, rows = leaderboard.metric_columns, []
    for index, row in enumerate(leaderboard.rows):
        seeds = len(row.runs) if index < len(leaderboard.variants) else "--"
        rows.append([row.name, seeds, *(_format_primary_cell(leaderboard, row, *column) for column in columns)])
    return _render_tabular(comments, ["Variant", "Seeds", *map(" ".join, columns)], rows)


def _iter_breakdown_tables(leaderboard: Leaderboard) -> Iterator[str]:
    stats: list[dict[Any, Any]] = [row.breakdown_stats.to_dict("index") for row in leaderboard.rows]
    keys = dict.fromkeys(key for each in stats for key in each if key[2] == "f1")
    for split in dict.fromkeys(split for split, *_ in keys):
        rows = [[key[1], *(_format_stats("f1", each.get(key)) for each in stats)] for key in keys if key[0] == split]
        headings = ["Type or label", *(row.name for row in leaderboard.rows)]
        yield _render_tabular([f"{leaderboard.title}: F1 by type on {split}."], headings, rows)


def _render_tabular(comments: Sequence[str], headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    # Only the names and headings are escaped: the scores are LaTeX already.
    style = pd.DataFrame(rows, columns=list(headings)).style.hide()
    style = style.format(escape="latex", subset=[headings[0]]).format_index(escape="latex", axis="columns")
    tabular = style.to_latex(column_format="l" + "r" * (len(headings) - 1), hrules=True)
    return "".join(f"% {' '.join(comment.split())}\n" for comment in comments) + tabular


def _format_primary_cell(leaderboard: Leaderboard, row: LeaderboardRow[Scores], split: str, metric: str) -> str:
    """Returns a score with its mark, and the split's count of leaked records."""
    cell = _format_stats(metric, row.metric_stats.to_dict("index").get((split, metric)))
    cell += f"\\textsuperscript{{{MARK}}}" if leaderboard.is_marked(row, split) else ""
    leaked = row.scores[split][0].leaked if split in row.scores else 0
    return f"{cell} ({leaked:,} leaked)" if leaked else cell


def _format_stats(metric: str, stats: Mapping[Any, float] | None) -> str:
    """Returns a mean and any standard deviation as LaTeX math, or a dash for a missing score."""
    if not stats:
        return "--"
    return "$" + r" \pm ".join(format_score(metric, value) for value in stats.values() if pd.notna(value)) + "$"
