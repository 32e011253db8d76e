"""Shards to the token cache."""

import logging
import re
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from workflow_lib.core.content import Content
from workflow_lib.core.digests import changed_files, digest_file, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import children
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import DamagedFile, Stored
from workflow_lib.core.units import plural
from workflow_lib.formats.base import TRAIN
from workflow_lib.models.settings import TokenizerReceipt
from workflow_lib.models.tokenizer import open_tokenizer
from workflow_lib.shards.cache import ORIGIN, TARGETS, Cache, Chunk
from workflow_lib.shards.chunks import write_chunks
from workflow_lib.shards.manifest import Manifest, remove_extra_parts, share
from workflow_lib.shards.tars import read_shard, read_split
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.data import EncodeJob
from workflow_lib.tasks.encoder import EncoderSetup

log = logging.getLogger(__name__)


class _Encoded(Stored):
    """A copy of the job's output, which Snakemake does not delete, and a digest of what it was made from."""

    made_from: str
    cache: Cache


def encode(job: EncodeJob, context: Context) -> None:
    """Any change to a held-out split reruns this for the train split. Its chunks stay unless other records leak."""
    layout, (output,) = context.layout, job.outputs(context.layout)
    sources = (job.split.manifest(layout), layout.tokenizer(job.encoding.tokenizer.slug))
    dropped = [layout.dropped(job.split.dataset)] * job.drops
    made_from = digest_value([job.param(), *map(digest_file, [*sources, *dropped])])
    kept, cache = output.with_name(f".{job.part}.kept.json"), None
    remove_extra_parts(output.parent, job.split.parts)
    with suppress(FileNotFoundError, DamagedFile):
        if (last := _Encoded.read(kept)).made_from == made_from and not changed_files(output.parent, last.cache.files):
            cache = last.cache
    if cache is None:
        _Encoded(made_from=made_from, cache=(cache := _encode(job, layout, output))).write(kept)
    cache.write(output)
    log.info("%s: encoded %s.", job.split, plural(cache.samples, "sample"))


def _encode(job: EncodeJob, layout: Layout, output: Path) -> Cache:
    split, encoding = job.split, job.encoding
    manifest, receipt = Manifest.read(split.manifest(layout)), layout.tokenizer(encoding.tokenizer.slug)
    setup = EncoderSetup(
        open_tokenizer(receipt.parent),
        TokenizerReceipt.read(receipt),
        encoding.cutoff_len,
        labels=list(manifest.labels),
        for_training=split.name == TRAIN,
        files=[file.name for file in manifest.sources],
        sensitive=job.sensitive,
        example=(example := _first_content(job, layout)),
    )
    encoder = encoding.task.encoder(setup)
    dtypes = {**encoder.dtypes, TARGETS: "int32", ORIGIN: "int64"}
    dropped = np.load(layout.dropped(split.dataset)) if job.drops else np.empty(0)

    _remove_old_chunks(output.parent, manifest, job)
    chunks: list[Chunk] = []
    for shard in (shards := share(manifest.shards, job.part, split.parts)):
        records = list(read_shard(split.shards(layout), shard))
        unwanted = np.isin([record.number for record in records], dropped)
        for row in np.flatnonzero(unwanted):
            encoder.note("duplicates and leaks, left out", records[row])
        kept = [record for record, is_unwanted in zip(records, unwanted, strict=True) if not is_unwanted]
        chunks += write_chunks(
            output.parent, split.shards(layout), shard, kept, encoder.samples, dtypes, manifest.sources
        )
    return Cache(
        dataset=split.dataset,
        split=split.name,
        holds=example.kind,
        form=example.form,
        sources=manifest.sources,
        shards=shards,
        labels=setup.labels,
        dtypes=dtypes,
        chunks=chunks,
        counts=encoder.counts,
        noted=encoder.noted,
    )


def _remove_old_chunks(folder: Path, manifest: Manifest, job: EncodeJob) -> None:
    """Deletes this part's earlier chunks, and those of shards that the split no longer has."""
    own = share(manifest.shards, job.part, job.split.parts)
    others = {shard.name for shard in manifest.shards} - {shard.name for shard in own}
    for path in children(folder):
        if (shard := re.match(r"shard-\d+", path.name)) and f"{shard[0]}.tar" not in others:
            path.unlink(missing_ok=True)


def _first_content(job: EncodeJob, layout: Layout) -> Content:
    """Validation has seen to it that the other records are of its kind."""
    with closing(read_split(job.split.shards(layout))) as records:
        first, task = next(records, None), job.encoding.task
    if first is None:
        raise ShardlineError(f"{job.split} has no record left. See its rejects.jsonl.")
    if not isinstance(first.content, task.reads):
        manifest = job.split.manifest(layout)
        read_as = [f"see the notes in {manifest}"] if job.sensitive else Manifest.read(manifest).notes
        notes = "".join(f"  {note}\n" for note in read_as)
        raise ShardlineError(
            f"{job.split} holds {first.content.noun}, but `kind: {task.kind}` takes "
            f"{' or '.join(kind.noun for kind in task.reads)}. It was read as:\n{notes}"
            "Change the task, or say what the files hold with the dataset's `format`, `holds` and `fields`."
        )
    content: Content = first.content
    return content
