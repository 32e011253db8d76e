"""The `encode` stage: tokenizes a split's shards into the token cache.

The token cache keeps each shard's samples in files called chunks. A part is one parallel job's share of the shards.
"""

import hashlib
import logging
import re
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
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
from workflow_lib.shards.duplicates import find_held_out_records
from workflow_lib.shards.manifest import Manifest, remove_extra_parts
from workflow_lib.shards.stats import DatasetStats
from workflow_lib.shards.tars import read_shard
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.tokens import EncodeJob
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
    inputs = [layout.converted_part(*job.part_key), layout.tokenizer_metadata(job.encoding.tokenizer.slug)]
    manifest, dropped = Manifest.read(inputs[0]), _find_dropped_records(job, layout)
    digests = [*map(digest_file, inputs), hashlib.sha256(dropped.tobytes()).hexdigest()]
    inputs_digest = digest_value([job.snakemake_param(), *digests])
    result_path, cache = output.with_name(f".{job.part}.kept.json"), None
    remove_extra_parts(output.parent, job.split.num_parts)
    layout.merged_tokens(job.split.dataset, job.encoding.slug, job.split.name).unlink(missing_ok=True)
    if not job.waits_for_dataset and _has_errors(job, layout, manifest):
        log.warning("%s: part %d has errors, and is not encoded. `validate` reports them.", job.split, job.part)
        _build_empty_cache(job, manifest).write(output)
        return
    with suppress(FileNotFoundError, CorruptFileError):
        last = _CachedEncodeResult.read(result_path)
        if last.made_from == inputs_digest and not find_changed_files(output.parent, last.cache.files):
            cache = last.cache
    if cache is None:
        _remove_chunks(job, output.parent)
        cache = _encode(job, layout, manifest, dropped)
        _CachedEncodeResult(made_from=inputs_digest, cache=cache).write(result_path)
    cache.write(output)
    log.info("%s: encoded %s.", job.split, format_count(cache.num_samples, "sample"))


def _find_dropped_records(job: EncodeJob, layout: ResultsLayout) -> Array:
    """Returns the numbers of the duplicates and leaks to leave out."""
    if not job.drops_records:
        return np.empty(0)
    if job.waits_for_dataset:
        dropped: Array = np.load(layout.dropped_records(job.split.dataset))
        return dropped
    held_out = (np.load(layout.dedup_hashes(*key)) for split in job.leak_splits for key in split.part_keys())
    return find_held_out_records(np.load(layout.dedup_hashes(*job.part_key)), held_out)


def _has_errors(job: EncodeJob, layout: ResultsLayout, manifest: Manifest) -> bool:
    """Returns whether this part alone makes the dataset's validation fail."""
    stats = DatasetStats.read(layout.validated_part(*job.part_key))
    errors = [*manifest.findings.with_severity("error"), *stats.findings.with_severity("error")]
    return bool(errors) or len(stats.kinds) > 1 or len(stats.forms) > 1


def _build_empty_cache(job: EncodeJob, manifest: Manifest) -> CacheManifest:
    names = {"dataset": job.split.dataset, "split": job.split.name}
    return CacheManifest(**names, sources=manifest.sources, labels=[], dtypes={}, chunks=[], counts=Counter())


def _encode(job: EncodeJob, layout: ResultsLayout, manifest: Manifest, dropped: Array) -> CacheManifest:
    split, encoding, shard_dir = job.split, job.encoding, job.split.shard_dir(layout)
    if not manifest.shards:
        if split.num_parts == 1:
            raise ShardlineError(f"{split} has no record left. See its rejects.jsonl.")
        return _build_empty_cache(job, manifest)
    folder = layout.token_cache_dir(split.dataset, encoding.slug, split.name)
    tokenizer_path = layout.tokenizer_metadata(encoding.tokenizer.slug)
    example = _read_first_content(job, layout, manifest)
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
    chunks = list[CacheChunk]()
    for shard in manifest.shards:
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
        shards=manifest.shards,
        labels=setup.labels,
        label_fields=encoder.label_fields,
        dtypes=dtypes,
        chunks=chunks,
        counts=encoder.issue_counts,
        noted=encoder.issue_locations,
    )


def _remove_chunks(job: EncodeJob, folder: Path) -> None:
    """Deletes the chunks of all shard numbers that fall to this part, also of shards that the split no longer has."""
    for path in list_dir(folder):
        if (shard := re.match(r"shard-(\d+)", path.name)) and int(shard[1]) % job.split.num_parts == job.part:
            path.unlink(missing_ok=True)


def _read_first_content(job: EncodeJob, layout: ResultsLayout, manifest: Manifest) -> RecordContent:
    """Returns the first record's content, or raises if the task cannot read it. All records are of one kind."""
    with closing(read_shard(job.split.shard_dir(layout), manifest.shards[0])) as records:
        first, task = next(records), job.encoding.task
    if not isinstance(first.content, task.reads):
        read_as = [f"see the notes in {layout.converted_part(*job.part_key)}"] if job.sensitive else manifest.notes
        notes = "".join(f"  {note}\n" for note in read_as)
        raise ShardlineError(
            f"{job.split} holds {first.content.display_name}, but `kind: {task.kind}` takes "
            f"{' or '.join(kind.display_name for kind in task.reads)}. The split was read as:\n{notes}"
            "Change the task, or say what the files hold with the dataset's `format`, `holds` and `fields`."
        )
    content: RecordContent = first.content
    return content
