"""Self-contained HTML pages: no script, no request, and users' text stays text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from workflow_lib.batching.lengths import LengthAnalysis
from workflow_lib.core.console import with_short_urls
from workflow_lib.core.units import human_seconds
from workflow_lib.report import plots
from workflow_lib.report.gallery import Card
from workflow_lib.report.results import RunResults
from workflow_lib.scoring.resampling import Comparison
from workflow_lib.shards.validation import ValidationReport


class Contest(NamedTuple):
    """A run against the best one on a split."""

    split: str
    run: str
    best: str
    test: Comparison


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


_templates = Environment(
    loader=PackageLoader("workflow_lib.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters.update(short_urls=with_short_urls, number=_number, seconds=human_seconds, percent="{:.1%}".format)


def run_page(run: RunResults, datasets: Mapping[str, ValidationReport], galleries: Mapping[str, list[Card]]) -> str:
    lengths = LengthAnalysis.read(run.files.lengths)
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
        config=yaml.safe_dump(run.provenance.config, sort_keys=False, allow_unicode=True),
    )


def comparison_page(runs: Sequence[RunResults], contests: Sequence[Contest]) -> str:
    main = {
        run.name: {f"{split} {next(iter(row))}": next(iter(row.values())) for split, row in run.headlines.items()}
        for run in runs
    }
    trained = {run.name: run.steps for run in runs if run.steps}
    return _templates.get_template("comparison.html").render(
        runs=runs,
        main=main,
        contests=contests,
        columns=list(dict.fromkeys(column for scores in main.values() for column in scores)),
        losses_plot=plots.losses_plot(trained) if trained else None,
    )
