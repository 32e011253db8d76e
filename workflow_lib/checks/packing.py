"""Tells the user, before the queue, where a run that is to be packed will be padded instead."""

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.problems import ConfigProblem
from workflow_lib.config.schema import RunSettings


def check_packing_support(run_name: str, run: RunSettings, unsupported_reason: str | None, report: CheckReport) -> None:
    if run.batching.packed and unsupported_reason:
        why = (
            f"the model cannot pack, since {unsupported_reason}. It trains on the same steps in padded micro-batches. "
            "`strategy: bucketed` wastes less on padding."
        )
        report.problems.append(
            ConfigProblem("values", ("runs", run_name, "batching", "strategy"), why, severity="warning")
        )
