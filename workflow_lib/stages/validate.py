"""Reads every shard back, then judges the dataset as a whole."""

import logging

import numpy as np

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, write_text
from workflow_lib.shards.census import Census
from workflow_lib.shards.checks import records_to_drop
from workflow_lib.shards.manifest import Manifest, share
from workflow_lib.shards.tars import rebuild_advice
from workflow_lib.shards.validation import ValidationReport, census_of_shards, split_census
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.data import ValidateJob, ValidatePartJob

log = logging.getLogger(__name__)


def validate_part(job: ValidatePartJob, context: Context) -> None:
    layout, split = context.layout, job.split
    manifest = Manifest.read(split.manifest(layout))
    census, fingerprints = census_of_shards(
        split.shards(layout), manifest, share(manifest.shards, job.part, split.parts)
    )
    with atomic_file(layout.fingerprints(split.dataset, split.name, job.part)) as file:
        np.save(file, fingerprints)
    census.write(layout.validated_part(split.dataset, split.name, job.part))


def validate(job: ValidateJob, context: Context) -> None:
    layout = context.layout
    manifests, splits = [], {}
    for split in job.splits:
        manifests.append(manifest := Manifest.read(split.manifest(layout)))
        parts = [(job.dataset, split.name, part) for part in range(split.parts)]
        taken = [(Census.read(layout.validated_part(*part)), np.load(layout.fingerprints(*part))) for part in parts]
        splits[split.name] = split_census(split.shards(layout), manifest, taken)
    notes = [note for manifest in manifests for note in manifest.notes]
    report = ValidationReport.of(splits, [manifest.findings for manifest in manifests], notes, job.checks)
    (private := layout.private_validation(job.dataset)).unlink(missing_ok=True)
    if job.checks.sensitive:
        report.write(private)
        report = report.without_text(private)
    report.write(layout.validation(job.dataset))

    for warning in report.warnings:
        log.warning("%s", warning)
    if report.errors:
        damaged = [split for split in job.splits if splits[split.name].census.findings.of("error")]
        lines = [
            f"The dataset '{job.dataset}' is not fit to use.",
            *(f"  {error}" for error in report.errors),
        ]
        lines += [rebuild_advice(split.shards(layout)) for split in damaged]
        raise ShardlineError("\n".join([*lines, f"The report is {layout.validation(job.dataset)}."]))
    layout.dropped(job.dataset).unlink(missing_ok=True)
    if job.checks.drops:
        with atomic_file(layout.dropped(job.dataset)) as file:
            np.save(file, records_to_drop(splits, job.checks.duplicates, job.checks.leaks))
    log.info("%s is valid: %s.", job.dataset, report.totals())
    write_text(layout.validation_stamp(job.dataset), report.model_dump_json())
