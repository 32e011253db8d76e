"""The `encode` stage: tokenizes a split's shards into the token cache.

The token cache keeps each shard's samples in files called chunks. A part is one parallel job's share of the shards.
"""

import logging
import re
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from workflow_lib.core.content import RecordContent
from workflow_lib.core.digests import digest_file, digest_value, find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import CorruptFileError, VersionedModel
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, ORIGIN_FIELD, CacheChunk, CacheManifest
from workflow_lib.shards.chunks import write_chunks
from workflow_lib.shards.manifest import Manifest, remove_extra_parts, select_part
from workflow_lib.shards.tars import read_shard, read_split
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import EncodeJob
from workflow_lib.tasks.encoder import EncoderSetup

log = logging.getLogger(__name__)


class _CachedEncodeResult(VersionedModel):
    """Holds a copy of the job's output, which Snakemake does not delete, and a digest of the job's inputs."""

    made_from: str
    cache: CacheManifest


def encode(job: EncodeJob, context: JobContext) -> None:
    """Tokenizes one part of a split, or reuses the chunks of the last time if the inputs have the same content.

    Any change to a held-out split reruns this job for the train split, whose chunks change only if other records leak.
    The files of parts and shards that the split no longer has are deleted.
    """
    layout, (output,) = context.layout, job.outputs(context.layout)
    inputs = [job.split.manifest_path(layout), layout.tokenizer_metadata(job.encoding.tokenizer.slug)]
    inputs += [layout.dropped_records(job.split.dataset)] if job.drops_records else []
    inputs_digest = digest_value([job.snakemake_param(), *map(digest_file, inputs)])
    result_path, cache = output.with_name(f".{job.part}.kept.json"), None
    remove_extra_parts(output.parent, job.split.num_parts)
    with suppress(FileNotFoundError, CorruptFileError):
        last = _CachedEncodeResult.read(result_path)
        if last.made_from == inputs_digest and not find_changed_files(output.parent, last.cache.files):
            cache = last.cache
    if cache is None:
        cache = _encode(job, layout, output.parent)
        _CachedEncodeResult(made_from=inputs_digest, cache=cache).write(result_path)
    cache.write(output)
    log.info("%s: encoded %s.", job.split, format_count(cache.num_samples, "sample"))


def _encode(job: EncodeJob, layout: ResultsLayout, folder: Path) -> CacheManifest:
    split, encoding, shard_dir = job.split, job.encoding, job.split.shard_dir(layout)
    manifest = Manifest.read(split.manifest_path(layout))
    tokenizer_path, example = layout.tokenizer_metadata(encoding.tokenizer.slug), _read_first_content(job, layout)
    setup = EncoderSetup(
        load_fast_tokenizer(tokenizer_path.parent),
        TokenizerMetadata.read(tokenizer_path),
        encoding.cutoff_len,
        labels=list(manifest.labels),
        for_training=split.name == TRAIN_SPLIT,
        files=[file.name for file in manifest.sources],
        sensitive=job.sensitive,
        first_content=example,
    )
    encoder = encoding.task.encoder(setup)
    dtypes = {**encoder.dtypes, NUM_TARGETS_FIELD: "int32", ORIGIN_FIELD: "int64"}
    dropped = np.load(layout.dropped_records(split.dataset)) if job.drops_records else np.empty(0)

    shards, chunks = select_part(manifest.shards, job.part, split.num_parts), list[CacheChunk]()
    _remove_chunks_except(folder, {shard.name for shard in manifest.shards} - {shard.name for shard in shards})
    for shard in shards:
        records = list(read_shard(shard_dir, shard))
        drop_mask = np.isin([record.index for record in records], dropped)
        for row in np.flatnonzero(drop_mask):
            encoder.report_issue("duplicates and leaks, left out", records[row])
        records = [record for record, is_dropped in zip(records, drop_mask, strict=True) if not is_dropped]
        chunks += write_chunks(folder, shard_dir, shard, records, encoder.build_samples, dtypes, manifest.sources)
    return CacheManifest(
        dataset=split.dataset,
        split=split.name,
        holds=example.kind,
        form=example.shape_description,
        sources=manifest.sources,
        shards=shards,
        labels=setup.labels,
        dtypes=dtypes,
        chunks=chunks,
        counts=encoder.issue_counts,
        noted=encoder.issue_locations,
    )


def _remove_chunks_except(folder: Path, other_parts_shards: set[str]) -> None:
    """Deletes this part's earlier chunks, and the chunks of shards that the split no longer has."""
    for path in list_dir(folder):
        if (shard := re.match(r"shard-\d+", path.name)) and f"{shard[0]}.tar" not in other_parts_shards:
            path.unlink(missing_ok=True)


def _read_first_content(job: EncodeJob, layout: ResultsLayout) -> RecordContent:
    """Returns the first record's content, or raises if the task cannot read it. All records are of one kind."""
    with closing(read_split(job.split.shard_dir(layout))) as records:
        first, task = next(records, None), job.encoding.task
    if first is None:
        raise ShardlineError(f"{job.split} has no record left. See its rejects.jsonl.")
    if not isinstance(first.content, task.reads):
        manifest = job.split.manifest_path(layout)
        read_as = [f"see the notes in {manifest}"] if job.sensitive else Manifest.read(manifest).notes
        notes = "".join(f"  {note}\n" for note in read_as)
        raise ShardlineError(
            f"{job.split} holds {first.content.display_name}, but `kind: {task.kind}` takes "
            f"{' or '.join(kind.display_name for kind in task.reads)}. The split was read as:\n{notes}"
            "Change the task, or say what the files hold with the dataset's `format`, `holds` and `fields`."
        )
    content: RecordContent = first.content
    return content
