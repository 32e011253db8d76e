"""Renders the HTML pages. Each page is self-contained, makes no network request, and escapes the user's text."""

from collections.abc import Mapping, Sequence
from itertools import product

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from workflow_lib.audit.lineage import build_lineage_tree
from workflow_lib.batching.lengths import LengthAnalysis
from workflow_lib.core.console import shorten_urls
from workflow_lib.core.formatting import format_bytes, format_duration, format_score
from workflow_lib.report import plots
from workflow_lib.report.gallery import GalleryItem
from workflow_lib.report.leaderboard import Leaderboard
from workflow_lib.report.results import RunResults
from workflow_lib.scoring.calibration import MIN_PREDICTIONS
from workflow_lib.shards.validation import ValidationReport

MAX_LOSS_CURVES = 10
"""How many of a leaderboard's best variants get a training curve on the comparison page."""


def _format_number(value: float | None, metric: str = "") -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else format_score(metric, value)


_loader = PackageLoader("workflow_lib.report")
_jinja = Environment(loader=_loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
_jinja.filters.update(
    short_urls=shorten_urls, number=_format_number, seconds=format_duration, bytes=format_bytes, percent="{:.1%}".format
)


def render_run_page(
    run: RunResults,
    datasets: Mapping[str, ValidationReport],
    galleries: Mapping[str, list[GalleryItem]],
    sensitive_datasets: Sequence[str],
) -> str:
    """Returns one run's page: its scores, errors, training curves, data and lineage.

    `datasets` has each dataset's validation report by name, and `galleries` has the thumbnails by `dataset/split`.
    """
    lengths = LengthAnalysis.read(run.paths.lengths)
    has_several_ranks = any(len(line["tokens"]) > 1 for line in run.rank_times)
    return _jinja.get_template("run.html").render(
        run=run,
        datasets=datasets,
        galleries=galleries,
        lengths=lengths,
        warnings=[str(warning) for report in datasets.values() for warning in report.warnings] + lengths.warnings,
        lengths_plot=plots.plot_lengths(lengths),
        training_plot=plots.plot_training(run.step_log) if run.step_log else None,
        validation_plot=plots.plot_validation(run.validation_log) if run.validation_log else None,
        reliability_plot=plots.plot_reliability(run.calibration) if run.calibration else None,
        min_predictions=MIN_PREDICTIONS,
        balance_plot=plots.plot_rank_balance(run.rank_times) if has_several_ranks else None,
        lineage=build_lineage_tree(run.provenance),
        sensitive=sensitive_datasets,
        config=yaml.safe_dump(run.provenance.config, sort_keys=False, allow_unicode=True),
    )


def _plot_learning_curves(table: Leaderboard) -> str | None:
    panels: dict[tuple[str, str], dict[str, plots.Curve]] = {}
    for (split, metric), (name, variants) in product(table.metric_columns, table.learning_curves.items()):
        if all(split in variant.scores for variant in variants):
            panels.setdefault((split, metric), {})[name] = [
                (variant.runs[0].num_samples_seen, [seed.primary_value for seed in variant.scores[split]])
                for variant in variants
            ]
    return plots.plot_learning_curves(panels) if panels else None


def render_comparison_page(leaderboards: Sequence[Leaderboard]) -> str:
    """Returns the page with every leaderboard, its paired tests, and the loss curve of each variant's first seed."""
    tables = []
    for table in leaderboards:
        logs = {row.name: row.runs[0].step_log for row in table.variants[:MAX_LOSS_CURVES] if row.runs[0].step_log}
        tables.append((table, _plot_learning_curves(table), plots.plot_losses(logs) if logs else None))
    return _jinja.get_template("comparison.html").render(tables=tables)
