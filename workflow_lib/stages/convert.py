"""The `convert` stage, which turns raw records into tar shards.

A piece is a file, a span of a file's lines, or several small files, and is converted again only when it changes. A
part is one parallel job's share of a split's pieces. Errors in the raw files go into the manifests, so that `validate`
can report them all together.
"""

import logging
import shutil
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import chain, groupby, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any

from workflow_lib.config.pieces import Piece
from workflow_lib.config.raw_inputs import RawInput
from workflow_lib.core.digests import digest_file, digest_source, digest_value, stat_signature
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, make_partial_path
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.records import Record
from workflow_lib.core.settings import CorruptFileError, VersionedModel
from workflow_lib.core.text_batch import RecordStream, TextBatch
from workflow_lib.formats.archived import unpack_archives
from workflow_lib.formats.base import Reader
from workflow_lib.formats.split_reader import ALL_SHARDS, SplitReader
from workflow_lib.shards.manifest import PIECES_FOLDER, RawFile, ShardInfo
from workflow_lib.shards.pieces import PartManifest, PieceFiles, PieceManifest, remove_partial_files
from workflow_lib.shards.tars import index_path, write_shard
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import ConvertJob

WHOLE_FILE = sys.maxsize

log = logging.getLogger(__name__)


class _ConvertedPiece(VersionedModel):
    """Holds a piece's manifest, and what shows whether converting the piece again would give the same."""

    made_from: str
    last_head_line: int
    """For a span, the last of the file's first lines, from which its layout was detected."""
    manifest: PieceManifest


def convert(job: ConvertJob, context: JobContext) -> None:
    """Converts those of a part's pieces that are new or have changed, and lists them all in the part's manifest."""
    if not job.part:
        log.info("%s is read as `%s`.", job.split, job.settings.format)
    converter, manifests, num_kept = _PieceConverter(job, context.layout), [], 0
    remove_partial_files(converter.folder, (piece.name for piece in job.pieces))
    for piece in job.pieces:
        kept = converter.find_kept(piece)
        manifests.append(kept or converter.convert(piece))
        num_kept += bool(kept)
    if num_kept:
        log.info("%s: kept %s of %s.", job.split, f"{num_kept:,}", format_count(len(manifests), "converted piece"))
    PartManifest(pieces=manifests).write(*job.outputs(context.layout))


class _PieceConverter:
    def __init__(self, job: ConvertJob, layout: ResultsLayout) -> None:
        self._settings, self._split, self._layout = job.settings, job.split.name, layout
        self._split_dir = job.split.shard_dir(layout)
        self.folder = self._split_dir / PIECES_FOLDER
        self._job_digest = digest_value([job.settings.model_dump(mode="json"), job.split.name, job.code_digest()])
        self._read_head = lru_cache(1)(self._open_file)
        self._digests: dict[str, str] = {}
        """The digest of each file that this job has hashed, by its status."""

    def find_kept(self, piece: Piece) -> PieceManifest | None:
        """Returns the manifest from an earlier conversion of the same content, if its files are still there."""
        paths = PieceFiles.locate(self._split_dir, piece.name)
        with suppress(FileNotFoundError, CorruptFileError):
            kept = _ConvertedPiece.read(paths.converted)
            written = paths.converted.stat().st_mtime
            is_whole = all(_is_intact(self.folder, shard, written) for shard in kept.manifest.shards)
            if is_whole and paths.rejects.exists() and kept.made_from == self._digest(piece, kept.last_head_line):
                if piece.span:  # the whole file's digest changes with any of its spans
                    return kept.manifest.model_copy(update={"sources": [self._describe(piece.files[0])]})
                return kept.manifest
        return None

    def convert(self, piece: Piece) -> PieceManifest:
        """Writes a piece's shards, rejected records and manifest. Raises if a raw file has changed meanwhile."""
        paths = PieceFiles.locate(self._split_dir, piece.name)
        paths.converted.unlink(missing_ok=True)
        # Beside the shards, which are private if the data is, and under a name that the next try removes after a kill.
        unpacked = make_partial_path(paths.converted)
        try:
            given = [(file.readable_path(self._layout, self._settings), file.name) for file in piece.files]
            files, origins, archive_notes = unpack_archives(self._settings, given, unpacked)
            readers, first_number, last_head_line = self._open_readers(piece, files)
            with atomic_file(paths.rejects) as rejects:
                reader = SplitReader(self._settings, readers, self._split, rejects.write, first_number)
                labels, shards = Counter[str](), []
                groups = groupby(reader.iter_shard_batches(self._choose_shards(piece, files)), key=itemgetter(0))
                for number, group in groups:
                    tar = self.folder / f"{piece.name}_{number}.tar"
                    shards.append(write_shard(tar, _count_labels(group, labels), piece.key_prefix))
            verified = list(map(self._verify, piece.files))
            sources = [self._describe_member(*file, verified[at]) for file, at in zip(files, origins, strict=True)]
        finally:
            shutil.rmtree(unpacked, ignore_errors=True)
        manifest = PieceManifest(
            name=piece.name,
            samples=sum(shard.samples for shard in shards),
            shards=shards,
            sources=sources,
            labels=dict(sorted(labels.items())),
            notes=archive_notes if reader.reports_files else [],
            summaries=reader.summaries if reader.reports_files else [],
            findings=reader.findings,
            continues_file=piece.continues_file,
            numbers=(first_number + reader.num_passed, first_number + reader.num_passed + reader.num_taken),
        )
        made_from = self._digest(piece, last_head_line)
        _ConvertedPiece(made_from=made_from, last_head_line=last_head_line, manifest=manifest).write(paths.converted)
        return manifest

    def _open_readers(self, piece: Piece, files: list[tuple[Path, str]]) -> tuple[list[Reader[Any] | None], int, int]:
        """Returns a reader for each file, the number of the first entry, and the last line of the file's head."""
        if piece.span and (head := self._read_head(*files[0])):
            return [head[0].for_span(piece.span)], piece.span.first_line - 1, head[1]
        # Of a file that turns out not to be readable by spans, the first piece reads everything.
        is_empty = piece.span and piece.continues_file
        return [] if is_empty else [self._settings.reader(*file) for file in files], 0, WHOLE_FILE

    def _open_file(self, path: Path, name: str) -> tuple[Reader[Any], int] | None:
        reader = self._settings.reader(path, name)
        return (reader, last_line) if reader and (last_line := reader.read_head()) is not None else None

    def _choose_shards(self, piece: Piece, files: list[tuple[Path, str]]) -> range:
        index, count = piece.share
        if count == 1:
            return ALL_SHARDS
        total = max(count, SplitReader.from_files(self._settings, files).count_shards())
        return range(index * total // count, (index + 1) * total // count)

    def _digest(self, piece: Piece, last_head_line: int) -> str:
        """Returns a digest of all that decides a piece's shards and messages."""
        if piece.span:
            head = takewhile(lambda span: span.first_line <= last_head_line, piece.files[0].spans)
            content: object = [piece.span, [span.digest for span in head]]
        else:
            # Only the name of a hub dataset's download leaves its content open.
            content = [self._describe(file).model_dump() if file.is_from_hub else file.sha256 for file in piece.files]
        return digest_value([self._job_digest, [file.name for file in piece.files], content, piece.key_prefix])

    def _describe(self, file: RawInput) -> RawFile:
        """Returns the manifest's entry for a raw file."""
        if file.version:
            return RawFile(name=file.name, sha256=self._hash(file), commit=file.version)
        if not file.is_from_hub:
            return RawFile(name=file.name, sha256=file.sha256)
        commit = self._layout.download_commit_file(file.sha256).read_text().strip()
        return RawFile(name=file.name, sha256=self._hash(file), commit=commit)

    def _describe_member(self, path: Path, name: str, given: RawFile) -> RawFile:
        """Returns `given`, or if that is the archive of the file at `path`, an entry for the member."""
        if name == given.name:
            return given
        return RawFile(name=name, sha256=digest_source(path, self._settings.list_sidecar_files(path)), archive=given)

    def _verify(self, file: RawInput) -> RawFile:
        """Returns the manifest's entry for a raw file. Raises if the file is not what the job expects."""
        if (described := self._describe(file)).sha256 != self._hash(file):
            fix = f"Delete {file.path(self._layout)} and rerun." if file.is_download else "Run the workflow again."
            raise ShardlineError(f"{file.name} has changed since the workflow started. {fix}")
        return described

    def _hash(self, file: RawInput) -> str:
        """Returns the digest that a raw file has now. It reads the file only if its status is new."""
        path = file.path(self._layout)

        def list_sidecars() -> Iterable[Path]:
            return () if file.is_download else self._settings.list_sidecar_files(path)

        if (signature := stat_signature(chain([path], list_sidecars())).digest) == file.signature:
            return file.sha256
        if signature not in self._digests:
            self._digests[signature] = digest_source(path, list_sidecars())
        return self._digests[signature]


def _is_intact(folder: Path, shard: ShardInfo, written: float) -> bool:
    """Returns whether a shard and its index are there. Only a tar that was touched after `written` is hashed."""
    status = (tar := folder / shard.name).stat()
    is_complete = status.st_size == shard.bytes and index_path(tar).exists()
    return is_complete and (status.st_mtime <= written or digest_file(tar) == shard.sha256)


def _count_labels(numbered_records: Iterable[tuple[int, Record | TextBatch]], labels: Counter[str]) -> RecordStream:
    for _, record in numbered_records:
        if isinstance(record, Record) and (found := record.content.labels):
            labels.update(found)
        yield record
