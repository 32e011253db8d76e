"""The comparison of all runs, for a spreadsheet and for a paper."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from workflow_lib.report.leaderboard import Leaderboard, MeanStd, VariantResults

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}


def render_csv(leaderboards: Sequence[Leaderboard]) -> str:
    """A row for each variant, with every headline number."""
    rows = []
    for table in leaderboards:
        first = table.variants[0].name
        for rank, variant in enumerate(table.variants, start=1):
            row: dict[str, object] = {
                "sweep": variant.sweep,
                "variant": variant.name,
                "rank": rank if table.ranking_splits else None,
                "seeds": len(variant.runs),
                "runs": " ".join(run.name for run in variant.runs),
            }
            for (split, metric), (mean, deviation) in variant.metric_stats.items():
                row |= {f"{split} {metric} mean": mean, f"{split} {metric} sd": deviation}
            row |= {f"{split} leaked": seeds[0].leaked for split, seeds in variant.scores.items() if seeds[0].leaked}
            against_first = (
                each for each in table.paired_tests if (each.variant_a, each.variant_b) == (first, variant.name)
            )
            rows.append(row | {f"{each.split} p against the first": each.adjusted_p for each in against_first})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def render_latex(leaderboards: Sequence[Leaderboard]) -> str:
    return "\n".join(
        ["% Needs \\usepackage{booktabs}.", *(line for table in leaderboards for line in _render_tabular(table))]
    )


def _render_tabular(table: Leaderboard) -> Iterator[str]:
    ranked = f", ranked on {', '.join(table.ranking_splits)}" * bool(table.ranking_splits)
    yield f"% {table.title}: mean and standard deviation over seeds{ranked}."
    yield from (f"% {' '.join(warning.split())}" for warning in table.warnings)
    yield rf"\begin{{tabular}}{{l{'r' * (1 + len(table.metric_columns))}}}"
    yield r"\toprule"
    yield _latex_row(["Variant", "Seeds", *(_escape_latex(" ".join(column)) for column in table.metric_columns)])
    yield r"\midrule"
    for variant in table.variants:
        cells = (
            _format_mean_std(variant.metric_stats.get(column)) + _format_leak_count(variant, column[0])
            for column in table.metric_columns
        )
        yield _latex_row([_escape_latex(variant.name), str(len(variant.runs)), *cells])
    yield from (r"\bottomrule", r"\end{tabular}", "")


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_leak_count(variant: VariantResults, split: str) -> str:
    leaked = variant.scores[split][0].leaked if split in variant.scores else 0
    return f" ({leaked:,} leaked)" if leaked else ""


def _format_mean_std(spread: MeanStd | None) -> str:
    if spread is None:
        return "--"
    return f"${spread.mean:.3f}$" if spread.std is None else rf"${spread.mean:.3f} \pm {spread.std:.3f}$"


def _escape_latex(text: str) -> str:
    return re.sub(r"[\\~^&%$#_{}]", lambda found: _LATEX_ESCAPES.get(found[0], f"\\{found[0]}"), text)
