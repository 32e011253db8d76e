"""The `manifest` stage, which joins a split's converted pieces into one folder of numbered shards.

A piece is a file, a span of a file's lines, or several small files. A part is one parallel job's share of the pieces.
"""

import logging
import shutil
import tempfile
from pathlib import Path

from workflow_lib.core.files import (
    PARTIAL_SUFFIX,
    atomic_file,
    list_dir,
    remove_partials,
    remove_path,
)
from workflow_lib.core.findings import Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.formats.archived import unpack_archives
from workflow_lib.formats.base import DatasetSettings
from workflow_lib.formats.split_reader import report_empty_split
from workflow_lib.shards.manifest import PIECES_FOLDER, REJECTS_FILE, Manifest
from workflow_lib.shards.pieces import (
    PieceFiles,
    PieceManifest,
    get_piece_name,
    merge_pieces,
    read_pieces,
    sync_links,
)
from workflow_lib.shards.tars import index_path
from workflow_lib.shards.validation import REJECTED_RECORD
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import ManifestJob

log = logging.getLogger(__name__)


def manifest(job: ManifestJob, context: JobContext) -> None:
    """Writes a split's manifest, shards and rejected records from its pieces, and deletes what it no longer has."""
    layout, split, folder = context.layout, job.split, job.split.shard_dir(context.layout)
    merged = merge_pieces(pieces := read_pieces(job.inputs(layout)))
    remove_partials(folder)
    _check_across_files(job, layout, merged.findings)
    if not any(range(*piece.numbers) for piece in pieces) and not merged.findings.totals["unreadable file"]:
        report_empty_split(job.settings, split.name, merged.sources[0].name, merged.findings)
    _link_shards(folder, pieces, merged)
    _remove_old_pieces(job, layout, pieces)

    (rejects_path := folder / REJECTS_FILE).unlink(missing_ok=True)
    if num_rejected := merged.findings.totals[REJECTED_RECORD]:
        with atomic_file(rejects_path) as rejects:
            for piece in pieces:
                with PieceFiles.locate(folder, piece.name).rejects.open("rb") as file:
                    shutil.copyfileobj(file, rejects)
        log.warning("%s: %s left out, and kept in %s.", split, format_count(num_rejected, "bad record"), rejects_path)
    merged.write(split.manifest_path(layout))
    for note in () if job.sensitive else merged.notes:  # a note may quote a first row that was taken for a header
        log.info("%s.", note)
    log.info("%s: %s in %s.", split, format_count(merged.samples, "record"), format_count(len(merged.shards), "shard"))


def _check_across_files(job: ManifestJob, layout: ResultsLayout, findings: Findings) -> None:
    """Runs the format's checks of all files together. Archives are unpacked only for a format that has such checks."""
    settings = job.settings
    if type(settings).check_across_files is DatasetSettings.check_across_files:
        return
    if settings.reports_files(job.split.name):
        given = [(file.readable_path(layout, settings), file.name) for file in job.files]
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", job.split.shard_dir(layout)) as folder:
            files = unpack_archives(settings, given, Path(folder)).files
            settings.check_across_files([path for path, _ in files], findings)


def _link_shards(folder: Path, pieces: list[PieceManifest], merged: Manifest) -> None:
    """Gives each piece's shards the names that they have in the split."""
    own = (folder / PIECES_FOLDER / shard.name for piece in pieces for shard in piece.shards)
    tars = {shard.name: source for shard, source in zip(merged.shards, own, strict=True)}
    indexes = {index_path(Path(name)).name: index_path(source) for name, source in tars.items()}
    sync_links(folder, tars | indexes, lambda name: name.endswith((".tar", ".index.npy")))


def _remove_old_pieces(job: ManifestJob, layout: ResultsLayout, pieces: list[PieceManifest]) -> None:
    """Deletes the files of pieces, shards and parts that the split no longer has."""
    names, folder = {piece.name for piece in pieces}, job.split.shard_dir(layout) / PIECES_FOLDER
    shards = {shard.name.removesuffix(".tar") for piece in pieces for shard in piece.shards}
    for path in list_dir(folder):
        is_shard = path.name.endswith((".tar", ".index.npy"))
        if get_piece_name(path.name) not in names or (is_shard and path.name.partition(".")[0] not in shards):
            remove_path(path)
    current = {str(part) for part in range(job.split.num_parts)}
    for path in list_dir(job.inputs(layout)[0].parent):
        part, kind, *_ = path.name.lstrip(".").split(".")
        if part not in current or kind not in ("converted", "validated"):
            remove_path(path)
