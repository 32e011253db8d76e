"""Reads every shard back, then judges the dataset as a whole."""

import logging

import numpy as np

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, atomic_write_text
from workflow_lib.shards.checks import records_to_drop
from workflow_lib.shards.manifest import Manifest, select_part
from workflow_lib.shards.stats import DatasetStats
from workflow_lib.shards.tars import format_rebuild_hint
from workflow_lib.shards.validation import ValidationReport, compute_shard_stats, merge_split_stats
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import ValidateJob, ValidatePartJob

log = logging.getLogger(__name__)


def validate_part(job: ValidatePartJob, context: JobContext) -> None:
    layout, split = context.layout, job.split
    manifest = Manifest.read(split.manifest_path(layout))
    census, fingerprints = compute_shard_stats(
        split.shard_dir(layout), manifest, select_part(manifest.shards, job.part, split.num_parts)
    )
    with atomic_file(layout.dedup_hashes(split.dataset, split.name, job.part)) as file:
        np.save(file, fingerprints)
    census.write(layout.validated_part(split.dataset, split.name, job.part))


def validate(job: ValidateJob, context: JobContext) -> None:
    layout = context.layout
    manifests, splits = [], {}
    for split in job.splits:
        manifests.append(manifest := Manifest.read(split.manifest_path(layout)))
        parts = [(job.dataset, split.name, part) for part in range(split.num_parts)]
        taken = [
            (DatasetStats.read(layout.validated_part(*part)), np.load(layout.dedup_hashes(*part))) for part in parts
        ]
        splits[split.name] = merge_split_stats(split.shard_dir(layout), manifest, taken)
    notes = [note for manifest in manifests for note in manifest.notes]
    report = ValidationReport.from_splits(splits, [manifest.findings for manifest in manifests], notes, job.checks)
    (private := layout.sensitive_findings(job.dataset)).unlink(missing_ok=True)
    if job.checks.sensitive:
        report.write(private)
        report = report.redacted(private)
    report.write(layout.validation_report(job.dataset))

    for warning in report.warnings:
        log.warning("%s", warning)
    if report.errors:
        damaged = [split for split in job.splits if splits[split.name].stats.findings.with_severity("error")]
        lines = [
            f"The dataset '{job.dataset}' is not fit to use.",
            *(f"  {error}" for error in report.errors),
        ]
        lines += [format_rebuild_hint(split.shard_dir(layout)) for split in damaged]
        raise ShardlineError("\n".join([*lines, f"The report is {layout.validation_report(job.dataset)}."]))
    layout.dropped_records(job.dataset).unlink(missing_ok=True)
    if job.checks.drops_records:
        with atomic_file(layout.dropped_records(job.dataset)) as file:
            np.save(file, records_to_drop(splits, job.checks.duplicates, job.checks.leaks))
    log.info("%s is valid: %s.", job.dataset, report.format_totals())
    atomic_write_text(layout.validation_marker(job.dataset), report.model_dump_json())
