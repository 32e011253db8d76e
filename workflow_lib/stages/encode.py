"""Shards to the token cache."""

import logging

from workflow_lib.core.units import plural
from workflow_lib.models.settings import TokenizerReceipt
from workflow_lib.models.tokenizer import open_tokenizer
from workflow_lib.shards.cache import ORIGIN, TARGETS, Cache, Origin, write_chunk
from workflow_lib.shards.manifest import Manifest, share
from workflow_lib.shards.tars import read_shard
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.data import EncodeJob

log = logging.getLogger(__name__)


def encode(job: EncodeJob, context: Context) -> None:
    layout, split, encoding = context.layout, job.split, job.encoding
    manifest, receipt = Manifest.read(split.manifest(layout)), layout.tokenizer(encoding.tokenizer.slug)
    labels = list(manifest.labels)
    tokenizer = open_tokenizer(receipt.parent)
    encoder = encoding.task.encoder(tokenizer, TokenizerReceipt.read(receipt), labels, encoding.cutoff_len)
    dtypes = {**encoder.dtypes, TARGETS: "int32", ORIGIN: "int64"}
    output = encoding.parts(layout, split)[job.part]

    chunks = []
    for shard in share(manifest.shards, job.part, split.parts):
        records = list(read_shard(split.shards(layout), shard))
        samples = [
            {**fields, ORIGIN: Origin(record.number, window, record.file, record.line)}
            for record, windows in zip(records, encoder.encode(records), strict=True)
            for window, fields in enumerate(windows)
        ]
        chunks.append(write_chunk(output.parent, shard.name.removesuffix(".tar"), samples, dtypes))
    cache = Cache(
        dataset=split.dataset,
        split=split.name,
        sources=manifest.sources,
        labels=labels,
        dtypes=dtypes,
        chunks=chunks,
        counts=+encoder.counts,
    )
    cache.write(output)
    log.info("%s: encoded %s.", split, plural(cache.samples, "sample"))
