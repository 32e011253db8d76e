"""The comparison of all runs, for a spreadsheet and for a paper."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from workflow_lib.report.standings import Spread, Standings, Variant

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}


def as_csv(tables: Sequence[Standings]) -> str:
    """A row for each variant, with every headline number."""
    rows = []
    for table in tables:
        first = table.variants[0].name
        for rank, variant in enumerate(table.variants, start=1):
            row: dict[str, object] = {
                "sweep": variant.sweep,
                "variant": variant.name,
                "rank": rank if table.ranked_on else None,
                "seeds": len(variant.runs),
                "runs": " ".join(run.name for run in variant.runs),
            }
            for (split, metric), (mean, deviation) in variant.spreads.items():
                row |= {f"{split} {metric} mean": mean, f"{split} {metric} sd": deviation}
            row |= {f"{split} leaked": seeds[0].leaked for split, seeds in variant.scores.items() if seeds[0].leaked}
            against_first = (each for each in table.contests if (each.ours, each.theirs) == (first, variant.name))
            rows.append(row | {f"{each.split} p against the first": each.adjusted_p for each in against_first})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_latex(tables: Sequence[Standings]) -> str:
    return "\n".join(["% Needs \\usepackage{booktabs}.", *(line for table in tables for line in _tabular(table))])


def _tabular(table: Standings) -> Iterator[str]:
    ranked = f", ranked on {', '.join(table.ranked_on)}" * bool(table.ranked_on)
    yield f"% {table.title}: mean and standard deviation over seeds{ranked}."
    yield from (f"% {' '.join(warning.split())}" for warning in table.warnings)
    yield rf"\begin{{tabular}}{{l{'r' * (1 + len(table.main_columns))}}}"
    yield r"\toprule"
    yield _row(["Variant", "Seeds", *(_escaped(" ".join(column)) for column in table.main_columns)])
    yield r"\midrule"
    for variant in table.variants:
        cells = (_spread(variant.spreads.get(column)) + _leaked(variant, column[0]) for column in table.main_columns)
        yield _row([_escaped(variant.name), str(len(variant.runs)), *cells])
    yield from (r"\bottomrule", r"\end{tabular}", "")


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _leaked(variant: Variant, split: str) -> str:
    leaked = variant.scores[split][0].leaked if split in variant.scores else 0
    return f" ({leaked:,} leaked)" if leaked else ""


def _spread(spread: Spread | None) -> str:
    if spread is None:
        return "--"
    return f"${spread.mean:.3f}$" if spread.deviation is None else rf"${spread.mean:.3f} \pm {spread.deviation:.3f}$"


def _escaped(text: str) -> str:
    return re.sub(r"[\\~^&%$#_{}]", lambda found: _LATEX.get(found[0], f"\\{found[0]}"), text)
