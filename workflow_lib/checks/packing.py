"""Tells the user, before the queue, where a run that is to be packed will be padded instead."""

from workflow_lib.checks.verdict import Verdict
from workflow_lib.config.problems import Problem
from workflow_lib.config.schema import RunSettings


def check_strategy(name: str, run: RunSettings, obstacle: str | None, verdict: Verdict) -> None:
    if run.batching.packed and obstacle:
        why = (
            f"the model cannot pack, since {obstacle}. It trains on the same steps in padded micro-batches. "
            "`strategy: bucketed` wastes less on padding."
        )
        verdict.problems.append(Problem("values", ("runs", name, "batching", "strategy"), why, severity="warning"))
