"""The `report` stage, which writes one run's page, and the `compare` stage, which sets all runs side by side."""

from functools import partial

from workflow_lib.core.files import atomic_write_text
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.report.gallery import iter_gallery_items
from workflow_lib.report.leaderboard import VariantResults, build_leaderboards
from workflow_lib.report.pages import render_comparison_page, render_run_page
from workflow_lib.report.results import RunResults, Scores
from workflow_lib.report.tables import render_breakdown_csv, render_csv, render_latex
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.results import CompareJob, ReportJob
from workflow_lib.tasks.ner import NerSettings


def report(job: ReportJob, context: JobContext) -> None:
    """Writes the run's report.html."""
    layout = context.layout
    datasets = {name: ValidationReport.read(layout.validation_marker(name)) for name in job.datasets}
    run, galleries = RunResults(job.run, layout, job.task), {}
    for split in job.gallery_splits:
        predictions = None if split.name == TRAIN_SPLIT else run.paths.predictions(split.dataset, split.name)
        galleries[str(split)] = list(iter_gallery_items(split.shard_dir(layout), predictions))
    atomic_write_text(run.paths.report, render_run_page(run, datasets, galleries, job.sensitive_datasets))


def compare(job: CompareJob, context: JobContext) -> None:
    """Writes the leaderboards of all runs as CSV, as LaTeX and as the top-level report.html."""
    layout, variants = context.layout, []
    for variant in job.variants:
        runs = [RunResults(run, layout, job.tasks[run]) for run in variant.runs]
        variants.append(VariantResults(variant.name, runs, variant.sweep, variant.ranking_splits, variant.unsized))
    baselines = [
        Scores(name, NerSettings(kind="ner"), layout.baseline_metrics(name), partial(layout.baseline_scorecard, name))
        for name in job.baselines
    ]
    leaderboards = build_leaderboards(variants, baselines)
    atomic_write_text(layout.breakdown_table, render_breakdown_csv(leaderboards))
    atomic_write_text(layout.comparison_table("csv"), render_csv(leaderboards))
    atomic_write_text(layout.comparison_table("tex"), render_latex(leaderboards))
    atomic_write_text(layout.report, render_comparison_page(leaderboards))
