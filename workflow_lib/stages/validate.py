"""The `validate_part` stage, which reads shards back, and the `validate` stage, which checks a whole dataset.

A piece is a file, a span of a file's lines, or several small files. A part is one parallel job's share of a split's
pieces. A leak is a training record that is also held out.
"""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.files import atomic_file, atomic_write_text, remove_partials
from workflow_lib.core.findings import Findings
from workflow_lib.core.settings import CorruptFileError, VersionedModel
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.formats.entities import name_mapped_count
from workflow_lib.shards.joins import open_split_database
from workflow_lib.shards.manifest import PIECES_FOLDER, Manifest
from workflow_lib.shards.near_copies import NearCopyFinder
from workflow_lib.shards.pieces import PieceFiles, PieceManifest, compute_offsets, read_pieces, remove_partial_files
from workflow_lib.shards.stats import DatasetStats, RecordHashes
from workflow_lib.shards.tars import format_rebuild_hint, index_path
from workflow_lib.shards.validation import ValidationReport, compute_shard_stats, merge_split_stats
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import ValidateJob, ValidatePartJob

log = logging.getLogger(__name__)


class _ValidatedPiece(VersionedModel):
    """Holds a piece's statistics, and a digest of the code and the shards that they are from."""

    made_from: str
    stats: DatasetStats


def validate_part(job: ValidatePartJob, context: JobContext) -> None:
    """Reads back the shards of a part's new and changed pieces, and writes their statistics and record hashes."""
    layout, folder = context.layout, job.split.shard_dir(context.layout)
    pieces = read_pieces(job.inputs(layout))
    remove_partial_files(folder / PIECES_FOLDER, (piece.name for piece in pieces))
    DatasetStats.merge([_validate_piece(job, folder, piece) for piece in pieces]).write(*job.outputs(layout))


def _validate_piece(job: ValidatePartJob, folder: Path, piece: PieceManifest) -> DatasetStats:
    paths, tars = PieceFiles.locate(folder, piece.name), [folder / PIECES_FOLDER / shard.name for shard in piece.shards]
    # A shard that was written to since has another time. Its ctime would also change with each link to it.
    times = [file.exists() and file.stat().st_mtime_ns for tar in tars for file in (tar, index_path(tar))]
    shards = [shard.sha256 for shard in piece.shards]
    made_from = digest_value([job.code_digest(), job.minhash_version, shards, times])
    with suppress(FileNotFoundError, CorruptFileError):
        kept = _ValidatedPiece.read(paths.validated)
        if kept.made_from == made_from and all(map(Path.exists, job.list_hash_files(paths))):
            return kept.stats
    for path in (paths.validated, *paths.sketches):
        path.unlink(missing_ok=True)
    sketches, is_train = paths.sketches if job.minhash_version else None, job.split.name == TRAIN_SPLIT
    stats, fingerprints = compute_shard_stats(folder / PIECES_FOLDER, piece, piece.shards, False, sketches, is_train)
    with atomic_file(paths.fingerprints) as file:
        np.save(file, fingerprints)
    _ValidatedPiece(made_from=made_from, stats=stats).write(paths.validated)
    return stats


def validate(job: ValidateJob, context: JobContext) -> None:
    """Merges the parts' results into the dataset's validation.json, and raises if that report has errors.

    Otherwise it writes the list of training records to drop, and the marker that later stages wait for.
    """
    layout, splits, counted = context.layout, {}, set[str]()
    manifests = [Manifest.read(split.manifest_path(layout)) for split in job.splits]
    for split, manifest in zip(job.splits, manifests, strict=True):
        folder, pieces, parts = split.shard_dir(layout), split.read_pieces(layout), []
        for piece, offsets in zip(pieces, compute_offsets(pieces), strict=True):
            paths = PieceFiles.locate(folder, piece.name)
            hashes = RecordHashes(paths.fingerprints, paths.sketches, offsets)
            parts.append((_ValidatedPiece.read(paths.validated).stats, hashes))
        counted.update(noun for piece in pieces for summary in piece.summaries for noun in summary.counts)
        splits[split.name] = merge_split_stats(folder, manifest, parts)
    notes = [note for manifest in manifests for note in manifest.notes]
    unused, place = Findings(), f"datasets.{job.dataset}.label_map"
    for label in (label for label in job.mapped_labels if name_mapped_count(label) not in counted):
        hint = did_you_mean(label, sorted({name for split in splits.values() for name in split.stats.labels}))
        unused.warn("unused label_map", place, f"no entity has the type '{label}'. {hint}")
    layout.near_copies(job.dataset).unlink(missing_ok=True)
    remove_partials(layout.dataset_dir(job.dataset))
    with open_split_database(splits, layout.dataset_dir(job.dataset)) as database:
        near = NearCopyFinder(database, job.checks.similarity) if job.checks.similarity else None
        report = ValidationReport.from_database(
            database, near, [*(each.findings for each in manifests), unused], notes, job.checks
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
