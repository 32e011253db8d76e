"""The page of one run, and the page and tables that compare them all."""

from workflow_lib.core.files import write_text
from workflow_lib.formats.base import TRAIN
from workflow_lib.report.gallery import cards
from workflow_lib.report.pages import comparison_page, run_page
from workflow_lib.report.results import RunResults
from workflow_lib.report.standings import Variant, standings
from workflow_lib.report.tables import as_csv, as_latex
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.results import CompareJob, ReportJob


def report(job: ReportJob, context: Context) -> None:
    layout = context.layout
    datasets = {name: ValidationReport.read(layout.validation_stamp(name)) for name in job.datasets}
    run, galleries = RunResults(job.run, layout, job.task), {}
    for split in job.pictured:
        predictions = None if split.name == TRAIN else run.files.predictions(split.dataset, split.name)
        galleries[str(split)] = list(cards(split.shards(layout), predictions))
    write_text(run.files.report, run_page(run, datasets, galleries, job.sensitive))


def compare(job: CompareJob, context: Context) -> None:
    layout = context.layout
    variants = [
        Variant(row.name, row.sweep, row.ranked_on, [RunResults(run, layout, job.tasks[run]) for run in row.runs])
        for row in job.rows
    ]
    tables = standings(variants)
    write_text(layout.table("csv"), as_csv(tables))
    write_text(layout.table("tex"), as_latex(tables))
    write_text(layout.report, comparison_page(tables))
