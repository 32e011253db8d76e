"""Warns, before any job is queued, about a run that asks for sequence packing but will be padded instead."""

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.problems import ConfigProblem
from workflow_lib.config.schema import RunSettings


def check_packing_support(run_name: str, run: RunSettings, unsupported_reason: str | None, report: CheckReport) -> None:
    """Adds a warning to `report` if the run is to be packed, and `unsupported_reason` says why its model cannot be."""
    if run.batching.packed and unsupported_reason:
        why = f"the model cannot pack, since {unsupported_reason}. It trains on the same steps in padded micro-batches."
        keys, fix = ("runs", run_name, "batching", "strategy"), "`strategy: bucketed` wastes less on padding."
        report.problems.append(ConfigProblem("values", keys, f"{why} {fix}", severity="warning"))
