"""The page of one run, and the page that compares them all."""

from workflow_lib.core.files import write_text
from workflow_lib.report.pages import comparison_page, run_page
from workflow_lib.report.results import RunResults
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import CompareJob, ReportJob


def report(job: ReportJob, context: Context) -> None:
    layout = context.layout
    datasets = {name: ValidationReport.read(layout.validation_stamp(name)) for name in job.datasets}
    write_text(layout.run(job.run).report, run_page(RunResults(job.run, layout, job.task), datasets))


def compare(job: CompareJob, context: Context) -> None:
    runs = [RunResults(name, context.layout, task) for name, task in job.tasks.items()]
    write_text(context.layout.report, comparison_page(runs))
