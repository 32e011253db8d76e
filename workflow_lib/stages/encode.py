"""The `encode` stage: tokenizes a split's shards into the token cache.

The token cache keeps each shard's samples in files called chunks. A piece is a file, a span of a file's lines, or
several small files, and is encoded again only when it changes. A part is one parallel job's share of the pieces.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import RecordContent
from workflow_lib.core.digests import digest_file, digest_value, find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import CorruptFileError, VersionedModel
from workflow_lib.core.text_batch import filter_records, get_origins
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, ORIGIN_FIELD, CacheChunk, CacheManifest
from workflow_lib.shards.chunks import write_chunks
from workflow_lib.shards.duplicates import find_held_out_records
from workflow_lib.shards.manifest import MANIFEST_FILE, PIECES_FOLDER
from workflow_lib.shards.pieces import (
    PieceFiles,
    PieceManifest,
    compute_offsets,
    format_summaries,
    read_pieces,
    remove_partial_files,
)
from workflow_lib.shards.stats import DatasetStats, Fingerprints
from workflow_lib.shards.tars import load_shard, read_shard
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.tokens import EncodedPart, EncodeJob
from workflow_lib.stages.merge_tokens import PIECE_CACHE_SUFFIX, write_split_cache
from workflow_lib.tasks.encoder import EncoderSetup

log = logging.getLogger(__name__)


class _EncodedPiece(VersionedModel):
    """Holds a piece's token cache, and a digest of all that decides its content."""

    made_from: str
    file_times: str = ""
    """A digest of the token files' sizes and modification times."""
    cache: CacheManifest


def encode(job: EncodeJob, context: JobContext) -> None:
    """Tokenizes those of a part's pieces that are new or have changed. A split's only part also joins their caches.

    Any change to a held-out split reruns this job for the train split, whose chunks change only if other records leak.
    """
    layout, (output,) = context.layout, job.outputs(context.layout)
    pieces = read_pieces([layout.converted_part(*job.part_key)])
    remove_partial_files(output.parent / PIECES_FOLDER, (piece.name for piece in pieces))
    layout.merged_tokens(job.split.dataset, job.encoding.slug, job.split.name).unlink(missing_ok=True)
    if not job.waits_for_dataset and _has_errors(job, layout, pieces):
        log.warning("%s: part %d has errors, and is not encoded. `validate` reports them.", job.split, job.part)
        EncodedPart(caches=[None] * len(pieces)).write(output)
        return
    caches = _PieceEncoder(job, layout)(pieces, list(_iter_dropped_records(job, layout, pieces)))
    if job.split.num_parts == 1:
        write_split_cache(job.split, layout, caches, output)
    else:
        EncodedPart(caches=caches).write(output)
    log.info("%s: encoded %s.", job.split, format_count(sum(cache.num_samples for cache in caches if cache), "sample"))


def _iter_dropped_records(job: EncodeJob, layout: ResultsLayout, pieces: Sequence[PieceManifest]) -> Iterator[Array]:
    """Yields each piece's duplicates and leaks to leave out, by the numbers that they have in its shards."""

    def load_fingerprints(split: DatasetSplit, piece: PieceManifest) -> Fingerprints:
        return np.load(PieceFiles.locate(split.shard_dir(layout), piece.name).fingerprints)  # type: ignore[no-any-return]

    if job.drops_records and job.waits_for_dataset:
        dropped, every = (
            np.load(layout.dropped_records(job.split.dataset), mmap_mode="r"),
            job.split.read_pieces(layout),
        )
        offsets = {piece.name: each.record for piece, each in zip(every, compute_offsets(every), strict=True)}
        for piece in pieces:
            start, stop = np.searchsorted(dropped, np.add(piece.numbers, offsets[piece.name]))
            yield dropped[start:stop] - offsets[piece.name]
    else:
        tables = [load_fingerprints(split, piece) for split in job.leak_splits for piece in split.read_pieces(layout)]
        held_out = [np.concatenate(tables)] if tables else []
        for piece in pieces:
            yield find_held_out_records(load_fingerprints(job.split, piece), held_out) if tables else np.empty(0)


def _has_errors(job: EncodeJob, layout: ResultsLayout, pieces: Sequence[PieceManifest]) -> bool:
    """Returns whether this part alone makes the dataset's validation fail."""
    stats = DatasetStats.read(layout.validated_part(*job.part_key))
    has_error = bool(Findings.merge([stats.findings, *(piece.findings for piece in pieces)]).with_severity("error"))
    return has_error or len(stats.kinds) > 1 or len(stats.forms) > 1


class _PieceEncoder:
    """Returns each piece's token cache: the last one if its inputs have the same content, or else a new one."""

    def __init__(self, job: EncodeJob, layout: ResultsLayout) -> None:
        self._job, self._folder = job, job.outputs(layout)[0].parent / PIECES_FOLDER
        self._shard_dir = job.split.shard_dir(layout) / PIECES_FOLDER
        self._tokenizer_path = layout.tokenizer_metadata(job.encoding.tokenizer.slug)
        settings = job.model_dump(mode="json", include={"encoding", "fastokens_version"})
        self._job_digests = [settings, job.code_digest(), digest_file(self._tokenizer_path)]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_fast_tokenizer(self._tokenizer_path.parent)

    def __call__(self, pieces: Sequence[PieceManifest], dropped: Sequence[Array]) -> list[CacheManifest | None]:
        work = [(piece, rows) for piece, rows in zip(pieces, dropped, strict=True) if piece.shards]
        kept = [self._read_kept(*each) for each in work]
        # New data must not cost a reading of all the old. Without any, the job may have been forced, to repair damage.
        trusts_times, caches, num_kept = None in kept, {}, 0
        for (piece, rows), old in zip(work, kept, strict=True):
            is_untouched = old and trusts_times and old.file_times == self._digest_times(old.cache)
            if old and (is_untouched or not find_changed_files(self._folder, old.cache.files)):
                caches[piece.name], num_kept = old.cache, num_kept + 1
                continue
            caches[piece.name] = cache = self._encode(piece, rows)
            made_from, times = self._digest_inputs(piece, rows), self._digest_times(cache)
            _EncodedPiece(made_from=made_from, file_times=times, cache=cache).write(self._locate(piece))
        if num_kept:
            log.info("%s: kept %s of %s.", self._job.split, f"{num_kept:,}", format_count(len(work), "encoded piece"))
        return [caches.get(piece.name) for piece in pieces]

    def _locate(self, piece: PieceManifest) -> Path:
        return self._folder / f"{piece.name}{PIECE_CACHE_SUFFIX}"

    def _read_kept(self, piece: PieceManifest, dropped: Array) -> _EncodedPiece | None:
        with suppress(FileNotFoundError, CorruptFileError):
            if (kept := _EncodedPiece.read(self._locate(piece))).made_from == self._digest_inputs(piece, dropped):
                return kept
        return None

    def _digest_inputs(self, piece: PieceManifest, dropped: Array) -> str:
        inputs = [shard.sha256 for shard in piece.shards] + [file.name for file in piece.sources]
        return digest_value([*self._job_digests, inputs, hashlib.sha256(dropped.tobytes()).hexdigest()])

    def _digest_times(self, cache: CacheManifest) -> str:
        statuses = (path.stat() for path in map(self._folder.joinpath, cache.files) if path.exists())
        return digest_value([(status.st_size, status.st_mtime_ns) for status in statuses])

    def _encode(self, piece: PieceManifest, dropped: Array) -> CacheManifest:
        job, chunks = self._job, list[CacheChunk]()
        example = next(read_shard(self._shard_dir, piece.shards[0])).content
        self._check_task_reads(example, piece)
        setup = EncoderSetup(
            self._tokenizer,
            TokenizerMetadata.read(self._tokenizer_path),
            job.encoding.cutoff_len,
            labels=list(piece.labels),
            for_training=job.split.name == TRAIN_SPLIT,
            files=[file.name for file in piece.sources],
            sensitive=job.sensitive,
            first_content=example,
        )
        encoder = job.encoding.task.encoder(setup)
        dtypes = {**encoder.dtypes, NUM_TARGETS_FIELD: "int32", ORIGIN_FIELD: "int64"}
        for shard in piece.shards:
            records = load_shard(self._shard_dir, shard)
            drop_mask = np.isin(get_origins(records)[:, 0], dropped)
            for row in np.flatnonzero(drop_mask).tolist():
                encoder.report_issue("duplicates and leaks, left out", records[row])
            records = filter_records(records, ~drop_mask)
            build = encoder.build_samples
            chunks += write_chunks(self._folder, self._shard_dir, shard, records, build, dtypes, piece.sources)
        return CacheManifest(
            dataset=job.split.dataset,
            split=job.split.name,
            holds=example.kind,
            form=example.shape_description,
            sources=[],
            labels=setup.labels,
            label_fields=encoder.label_fields,
            dtypes=dtypes,
            chunks=chunks,
            counts=encoder.issue_counts,
            noted=encoder.issue_locations,
        )

    def _check_task_reads(self, content: RecordContent, piece: PieceManifest) -> None:
        """Raises if the task cannot read a piece's first record. All records are of one kind."""
        job, task = self._job, self._job.encoding.task
        if not isinstance(content, task.reads):
            private = [f"see the notes in {self._shard_dir.parent / MANIFEST_FILE}"]
            notes = "".join(f"  {note}\n" for note in (private if job.sensitive else format_summaries(piece.summaries)))
            raise ShardlineError(
                f"{job.split} holds {content.display_name}, but `kind: {task.kind}` takes "
                f"{' or '.join(kind.display_name for kind in task.reads)}. The split was read as:\n{notes}"
                "Change the task, or say what the files hold with the dataset's `format`, `holds` and `fields`."
            )
