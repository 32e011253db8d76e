"""The page of one run, and the page that compares them all."""

from collections.abc import Iterator

from workflow_lib.core.files import write_text
from workflow_lib.core.layout import Layout
from workflow_lib.formats.base import TRAIN
from workflow_lib.report.gallery import cards
from workflow_lib.report.pages import Contest, comparison_page, run_page
from workflow_lib.report.results import RunResults
from workflow_lib.shards.tars import read_split
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import CompareJob, ReportJob


def report(job: ReportJob, context: Context) -> None:
    layout = context.layout
    datasets = {name: ValidationReport.read(layout.validation_stamp(name)) for name in job.datasets}
    run, galleries = RunResults(job.run, layout, job.task), {}
    for split in job.pictured:
        predictions = None if split.name == TRAIN else run.files.predictions(split.dataset, split.name)
        galleries[str(split)] = list(cards(split.shards(layout), predictions))
    write_text(run.files.report, run_page(run, datasets, galleries))


def compare(job: CompareJob, context: Context) -> None:
    runs = [RunResults(name, context.layout, task) for name, task in job.tasks.items()]
    write_text(context.layout.report, comparison_page(runs, list(_contests(job, runs, context.layout))))


def _contests(job: CompareJob, runs: list[RunResults], layout: Layout) -> Iterator[Contest]:
    for split in dict.fromkeys(split for splits in job.held_out.values() for split in splits):
        scored = [run for run in runs if split in job.held_out[run.name]]
        best = max(scored, key=lambda run: next(iter(run.headlines[str(split)].values())))
        for run in scored:
            if run is not best and type(run.scorer) is type(best.scorer):
                files = (each.files.predictions(split.dataset, split.name) for each in (run, best))
                if test := run.scorer.compare(read_split(split.shards(layout)), *files):
                    yield Contest(str(split), run.name, best.name, test)
