"""Self-contained HTML pages: they make no request, and users' text stays text."""

from collections.abc import Mapping, Sequence

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from workflow_lib.audit.lineage import build_lineage_tree
from workflow_lib.batching.lengths import LengthAnalysis
from workflow_lib.core.console import shorten_urls
from workflow_lib.core.formatting import format_bytes, format_duration
from workflow_lib.report import plots
from workflow_lib.report.gallery import GalleryItem
from workflow_lib.report.leaderboard import Leaderboard
from workflow_lib.report.results import RunResults
from workflow_lib.shards.validation import ValidationReport

MAX_LOSS_CURVES = 10


def _format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


_templates = Environment(
    loader=PackageLoader("workflow_lib.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters.update(
    short_urls=shorten_urls, number=_format_number, seconds=format_duration, bytes=format_bytes, percent="{:.1%}".format
)


def render_run_page(
    run: RunResults,
    datasets: Mapping[str, ValidationReport],
    galleries: Mapping[str, list[GalleryItem]],
    sensitive_datasets: Sequence[str],
) -> str:
    lengths = LengthAnalysis.read(run.paths.lengths)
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
        lengths_plot=plots.plot_lengths(lengths),
        training_plot=plots.plot_training(run.step_log) if run.step_log else None,
        validation_plot=plots.plot_validation(run.validation_log) if run.validation_log else None,
        balance_plot=plots.plot_rank_balance(run.rank_times) if has_ranks else None,
        lineage=build_lineage_tree(run.provenance),
        sensitive=sensitive_datasets,
        config=yaml.safe_dump(run.provenance.config, sort_keys=False, allow_unicode=True),
    )


def render_comparison_page(leaderboards: Sequence[Leaderboard]) -> str:
    def losses_plot(table: Leaderboard) -> str | None:
        """Of each variant's first seed."""
        curves = {
            each.name: each.runs[0].step_log for each in table.variants[:MAX_LOSS_CURVES] if each.runs[0].step_log
        }
        return plots.plot_losses(curves) if curves else None

    return _templates.get_template("comparison.html").render(
        tables=[(table, losses_plot(table)) for table in leaderboards]
    )
