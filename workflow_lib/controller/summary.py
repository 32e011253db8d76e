"""Prints the summary at the end of a workflow: the results, the errors of the failed jobs, or a dry run's totals."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.group_requests import build_request
from workflow_lib.controller.job_groups import Dependencies, Node, count_waits, plan_groups
from workflow_lib.controller.snakemake_internals import evaluate_resources
from workflow_lib.controller.staleness import JobGraph
from workflow_lib.core.console import JOB_START, console
from workflow_lib.core.formatting import format_count, format_score
from workflow_lib.core.slurm import PartitionLimits
from workflow_lib.report.results import RunResults
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.stages.jobs import Job


def print_results(snapshot: ConfigSnapshot, graph: JobGraph) -> None:
    """Prints each dataset's warnings, each finished run's headline metrics, and the paths of models and reports."""
    layout, config = snapshot.layout, snapshot.config
    for dataset in config.datasets:
        report = layout.validation_report(dataset)
        if report.exists() and (warnings := ValidationReport.read(report).warnings):
            kinds = ", ".join(dict.fromkeys(finding.kind for finding in warnings))
            console.print(f"\nThe dataset {dataset} has warnings ({kinds}). See {report}", style="yellow")
    for name, settings in config.runs.items():
        if config.fold_parent(name):
            continue
        run = RunResults(name, layout, settings.task)
        if not graph.is_stale(graph.get_job("report", run=name)):
            console.print(f"\n{name}", style="bold")
            width = max(map(len, ["applied", *run.headline_metrics]))
            for split, scores in run.headline_metrics.items():
                metrics = "  ".join(f"{key} {format_score(key, value)}" for key, value in scores.items())
                console.print(f"  {split:<{width}}  {metrics}")
            for split, folds in run.fold_scores.items():
                metric = next(iter(folds["mean"]))
                spread = " ± ".join(format_score(metric, folds[key][metric]) for key in ("mean", "sd"))
                console.print(f"  {split:<{width}}  {metric} {spread} over {len(folds['runs'])} folds")
            for warning in run.scorecard.warnings:
                console.print(f"  Warning: {warning}", style="yellow")
            console.print(f"  {'model':<{width}}  {run.paths.model}\n  {'report':<{width}}  {run.paths.report}")
            for dataset in settings.data.applied_datasets:
                if not graph.is_stale(graph.get_job("apply", run=name, dataset=dataset)):
                    console.print(f"  {'applied':<{width}}  {run.paths.applied(dataset)}")
            if run.fold_scores:
                console.print(f"  {'labels':<{width}}  {run.paths.label_issues}")
        elif not graph.is_stale(graph.get_job("stage", run=name)):
            console.print(f"\n{name} is prepared. See what it will be fed with `shardline peek {name}`.")
    if config.runs and len(config.runs) + len(config.baselines) > 1 and not graph.is_stale(graph.get_job("compare")):
        console.print(f"\nAll runs: {layout.report}")
    if not config.runs:
        console.print(f"\nThe config has no runs. The shards are in {layout.root / 'datasets'}.")


def print_dry_run_totals(snapshot: ConfigSnapshot, jobs: Mapping[Node, Job], dependencies: Dependencies) -> None:
    """Prints how many jobs would run, and what they would ask of SLURM. `jobs` has those that can be submitted."""
    if not (count := sum(bool(node.output) for node in dependencies)):
        return
    groups = [group for group in plan_groups(snapshot, jobs, dependencies) if not group.is_local]
    # SLURM is not asked how large its nodes are, so that a dry run works on any machine.
    requests = [
        build_request(snapshot, g.branches, jobs, evaluate_resources, lambda _: PartitionLimits()) for g in groups
    ]
    lines = [f"\nIn all, {format_count(count, 'job')} would run. With `--profile slurm`:"]
    similar = Counter((re.sub(r"\.\d+$", ".*", request.name), request.describe_resources()) for request in requests)
    width = max((len(name) for name, _ in similar), default=0)
    lines += [f"  {name:<{width}}  {f'{n} jobs of ' if n > 1 else ''}{asked}" for (name, asked), n in similar.items()]
    hours = sum(request.gpus * request.resources["runtime"] for request in requests) / 60
    queued, waits = format_count(len(groups), "SLURM job"), format_count(count_waits(groups, dependencies), "wait")
    lines.append(f"{queued}, {waits} in the queue, and up to {hours:,.1f} GPU-hours asked for at first.")
    print("\n".join(lines))


def print_failures(logs: Sequence[Path]) -> None:
    """Prints the error in each failed job's log, which Snakemake's output has scrolled past or never showed."""
    for log in logs:
        text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
        text = text.rpartition(JOB_START)[2]
        if error := re.search(r"^[\d :-]{19} (Error: .*)", text, re.MULTILINE | re.DOTALL):
            console.print(f"\n{error[1].rstrip()}", style="bold red")
            console.print(f"(from {log})")
