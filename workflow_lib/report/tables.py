"""Renders the leaderboards as CSV for a spreadsheet, and as LaTeX for a paper.

A leaderboard's rows are variants: runs that differ only in their seed. A leaked record is a held-out record that is
also in the training data.
"""

from collections.abc import Iterator, Sequence

import pandas as pd

from workflow_lib.report.leaderboard import Leaderboard, VariantResults


def render_csv(leaderboards: Sequence[Leaderboard]) -> str:
    """Returns a row for each variant, with the mean and standard deviation of every headline metric.

    A spreadsheet takes no cell for a formula, since every name from the config starts with a letter or a digit.
    """
    rows = [row for leaderboard in leaderboards for row in _iter_csv_rows(leaderboard)]
    # As objects, so that a column of integers with gaps does not become floats.
    return pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n")


def _iter_csv_rows(leaderboard: Leaderboard) -> Iterator[dict[str, object]]:
    tests = [test for test in leaderboard.paired_tests if test.variant_a == leaderboard.variants[0].name]
    for rank, variant in enumerate(leaderboard.variants, start=1):
        row: dict[str, object] = {"sweep": variant.sweep, "variant": variant.name}
        row["rank"] = rank if leaderboard.ranking_splits else None
        row |= {"seeds": len(variant.runs), "runs": " ".join(run.name for run in variant.runs)}
        for (split, metric), mean, sd in variant.metric_stats.itertuples(name=None):
            row |= {f"{split} {metric} mean": mean, f"{split} {metric} sd": sd}
        row |= {f"{split} leaked": seeds[0].leaked for split, seeds in variant.scores.items() if seeds[0].leaked}
        yield row | {f"{t.split} p against the first": t.adjusted_p for t in tests if t.variant_b == variant.name}


def render_latex(leaderboards: Sequence[Leaderboard]) -> str:
    """Returns a booktabs table of the primary metrics for each leaderboard, under comments that hold its warnings."""
    return "\n".join(["% Needs \\usepackage{booktabs}.", *map(_render_tabular, leaderboards)])


def _render_tabular(leaderboard: Leaderboard) -> str:
    ranked = f", ranked on {', '.join(leaderboard.ranking_splits)}" if leaderboard.ranking_splits else ""
    comments = [f"{leaderboard.title}: mean and standard deviation over seeds{ranked}.", *leaderboard.warnings]
    columns = leaderboard.metric_columns
    rows = [[row.name, len(row.runs), *(_format_cell(row, *col) for col in columns)] for row in leaderboard.variants]
    style = pd.DataFrame(rows, columns=["Variant", "Seeds", *map(" ".join, columns)]).style.hide()
    # Only the names and headings are escaped: the scores are LaTeX already.
    style = style.format(escape="latex", subset=["Variant"]).format_index(escape="latex", axis="columns")
    tabular = style.to_latex(column_format="lr" + "r" * len(columns), hrules=True)
    return "".join(f"% {' '.join(comment.split())}\n" for comment in comments) + tabular


def _format_cell(variant: VariantResults, split: str, metric: str) -> str:
    """Returns a score as LaTeX math, or a dash if the variant lacks it, and the split's count of leaked records."""
    cell, stats = "--", variant.metric_stats.to_dict("index").get((split, metric))
    if stats:
        cell = rf"${stats['mean']:.3f} \pm {stats['sd']:.3f}$" if len(variant.runs) > 1 else f"${stats['mean']:.3f}$"
    leaked = variant.scores[split][0].leaked if split in variant.scores else 0
    return f"{cell} ({leaked:,} leaked)" if leaked else cell
