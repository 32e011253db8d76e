"""Self-contained HTML pages: they make no request, and users' text stays text."""

from collections.abc import Mapping, Sequence

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from workflow_lib.audit.lineage import lineage_tree
from workflow_lib.batching.lengths import LengthAnalysis
from workflow_lib.core.console import with_short_urls
from workflow_lib.core.units import human_bytes, human_seconds
from workflow_lib.report import plots
from workflow_lib.report.gallery import Card
from workflow_lib.report.results import RunResults
from workflow_lib.report.standings import Standings
from workflow_lib.shards.validation import ValidationReport

MOST_CURVES = 10


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


_templates = Environment(
    loader=PackageLoader("workflow_lib.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters.update(
    short_urls=with_short_urls, number=_number, seconds=human_seconds, bytes=human_bytes, percent="{:.1%}".format
)


def run_page(
    run: RunResults,
    datasets: Mapping[str, ValidationReport],
    galleries: Mapping[str, list[Card]],
    sensitive: Sequence[str],
) -> str:
    lengths = LengthAnalysis.read(run.files.lengths)
    has_ranks = any(len(line["tokens"]) > 1 for line in run.rank_times)
    return _templates.get_template("run.html").render(
        run=run,
        datasets=datasets,
        galleries=galleries,
        lengths=lengths,
        warnings=[
            *(str(warning) for report in datasets.values() for warning in report.warnings),
            *lengths.warnings,
        ],
        lengths_plot=plots.lengths_plot(lengths),
        training_plot=plots.training_plot(run.steps) if run.steps else None,
        validation_plot=plots.validation_plot(run.validations) if run.validations else None,
        balance_plot=plots.balance_plot(run.rank_times) if has_ranks else None,
        lineage=lineage_tree(run.provenance),
        sensitive=sensitive,
        config=yaml.safe_dump(run.provenance.config, sort_keys=False, allow_unicode=True),
    )


def comparison_page(tables: Sequence[Standings]) -> str:
    def losses_plot(table: Standings) -> str | None:
        """Of each variant's first seed."""
        curves = {each.name: each.runs[0].steps for each in table.variants[:MOST_CURVES] if each.runs[0].steps}
        return plots.losses_plot(curves) if curves else None

    return _templates.get_template("comparison.html").render(tables=[(table, losses_plot(table)) for table in tables])
