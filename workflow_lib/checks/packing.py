"""Says, before any job is queued, that a run which would be packed is padded instead."""

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.models.packable import describe_padding_fallback


def check_packing_support(run_name: str, run: RunSettings, unsupported_reason: str | None, report: CheckReport) -> None:
    """Adds a line to `report` if the run is to be packed, and `unsupported_reason` says why its model cannot be."""
    if run.batching.packed and unsupported_reason:
        report.evidence["parallelism"].append(f"{run_name}: {describe_padding_fallback(unsupported_reason)}")
