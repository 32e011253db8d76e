"""The `validate_part` stage, which reads shards back, and the `validate` stage, which checks a whole dataset.

A part is one parallel job's share of a split's shards. A leak is a training record that is also held out.
"""

import logging

import numpy as np

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, atomic_write_text, remove_partials
from workflow_lib.shards.joins import open_split_database
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.near_copies import NearCopyFinder
from workflow_lib.shards.sketches import SketchFiles
from workflow_lib.shards.stats import DatasetStats
from workflow_lib.shards.tars import format_rebuild_hint
from workflow_lib.shards.validation import ValidationReport, compute_shard_stats, merge_split_stats
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import ValidateJob, ValidatePartJob

log = logging.getLogger(__name__)


def validate_part(job: ValidatePartJob, context: JobContext) -> None:
    """Reads one part's shards, and writes their statistics and the record hashes that reveal duplicates and leaks."""
    layout, split = context.layout, job.split
    manifest, sketches = (
        Manifest.read(*job.inputs(layout)),
        SketchFiles(*layout.sketches(split.dataset, split.name, job.part)),
    )
    for path in sketches:
        path.unlink(missing_ok=True)
        remove_partials(path.parent, path.name)
    stats, fingerprints = compute_shard_stats(
        split.shard_dir(layout), manifest, manifest.shards, sketches=sketches if job.minhash_version else None
    )
    stats_path, fingerprints_path = job.outputs(layout)
    with atomic_file(fingerprints_path) as file:
        np.save(file, fingerprints)
    stats.write(stats_path)


def validate(job: ValidateJob, context: JobContext) -> None:
    """Merges the parts' results into the dataset's validation.json, and raises if that report has errors.

    Otherwise it writes the list of training records to drop, and the marker that later stages wait for.
    """
    layout, splits = context.layout, {}
    manifests = [Manifest.read(split.manifest_path(layout)) for split in job.splits]
    for split, manifest in zip(job.splits, manifests, strict=True):
        keys = split.part_keys()
        parts = [(DatasetStats.read(layout.validated_part(*key)), layout.dedup_hashes(*key)) for key in keys]
        sketches = [SketchFiles(*layout.sketches(*key)) for key in keys]
        splits[split.name] = merge_split_stats(split.shard_dir(layout), manifest, parts, sketches)
    notes = [note for manifest in manifests for note in manifest.notes]
    layout.near_copies(job.dataset).unlink(missing_ok=True)
    remove_partials(layout.dataset_dir(job.dataset))
    with open_split_database(splits, layout.dataset_dir(job.dataset)) as database:
        near = NearCopyFinder(database, job.checks.similarity) if job.checks.similarity else None
        report = ValidationReport.from_database(
            database, near, [each.findings for each in manifests], notes, job.checks
        )
        dropped = database.list_dropped()
        if near:
            near.write(layout.near_copies(job.dataset))
    report_path, private_path = layout.validation_report(job.dataset), layout.sensitive_findings(job.dataset)
    private_path.unlink(missing_ok=True)
    if job.checks.sensitive:
        report.write(private_path)
        report = report.redacted(private_path)
    report.write(report_path)

    for warning in report.warnings:
        log.warning("%s", warning)
    if report.near_copies:
        log.info("%s lists all the near copies.", layout.near_copies(job.dataset))
    if report.errors:
        damaged = [split for split in job.splits if splits[split.name].stats.findings.with_severity("error")]
        lines = [f"The dataset '{job.dataset}' is not fit to use.", *(f"  {error}" for error in report.errors)]
        lines += [format_rebuild_hint(split.shard_dir(layout)) for split in damaged]
        raise ShardlineError("\n".join([*lines, f"The report is {report_path}."]))
    layout.dropped_records(job.dataset).unlink(missing_ok=True)
    if job.checks.drops_records:
        with atomic_file(layout.dropped_records(job.dataset)) as file:
            np.save(file, dropped)
    log.info("%s is valid: %s.", job.dataset, report.format_totals())
    atomic_write_text(layout.validation_marker(job.dataset), report.model_dump_json())
