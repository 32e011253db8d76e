"""Prints the summary at the end of a workflow: the results, or the errors of the failed jobs."""

import re
from collections.abc import Sequence
from pathlib import Path

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.staleness import JobGraph
from workflow_lib.core.console import JOB_START, console
from workflow_lib.report.results import RunResults
from workflow_lib.shards.validation import ValidationReport


def print_results(snapshot: ConfigSnapshot, graph: JobGraph) -> None:
    """Prints each dataset's warnings, each finished run's headline metrics, and the paths of models and reports."""
    layout, config = snapshot.layout, snapshot.config
    for dataset in config.datasets:
        report = layout.validation_report(dataset)
        if report.exists() and (warnings := ValidationReport.read(report).warnings):
            kinds = ", ".join(dict.fromkeys(finding.kind for finding in warnings))
            console.print(f"\nThe dataset {dataset} has warnings ({kinds}). See {report}", style="yellow")
    for name, settings in config.runs.items():
        run = RunResults(name, layout, settings.task)
        if not graph.is_stale(graph.get_job("report", run=name)):
            console.print(f"\n{name}", style="bold")
            width = max(map(len, ["report", *run.headline_metrics]))
            for split, scores in run.headline_metrics.items():
                metrics = "  ".join(f"{key} {value:.4f}" for key, value in scores.items())
                console.print(f"  {split:<{width}}  {metrics}")
            for warning in run.scorecard.warnings:
                console.print(f"  Warning: {warning}", style="yellow")
            console.print(f"  {'model':<{width}}  {run.paths.model}\n  {'report':<{width}}  {run.paths.report}")
        elif not graph.is_stale(graph.get_job("stage", run=name)):
            console.print(f"\n{name} is prepared. See what it will be fed with `shardline peek {name}`.")
    if len(config.runs) > 1 and not graph.is_stale(graph.get_job("compare")):
        console.print(f"\nAll runs: {layout.report}")
    if not config.runs:
        console.print(f"\nThe config has no runs. The shards are in {layout.root / 'datasets'}.")


def print_failures(logs: Sequence[Path]) -> None:
    """Prints the error in each failed job's log, which Snakemake's output has scrolled past or never showed."""
    for log in logs:
        text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
        text = text.rpartition(JOB_START)[2]
        if error := re.search(r"^[\d :-]{19} (Error: .*)", text, re.MULTILINE | re.DOTALL):
            console.print(f"\n{error[1].rstrip()}", style="bold red")
            console.print(f"(from {log})")
