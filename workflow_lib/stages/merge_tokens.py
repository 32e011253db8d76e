"""The `merge_tokens` stage: joins the token caches of a split's parts into the cache that one job would have written.

A part is one parallel job's share of a split. A chunk is the set of files that holds one shard's samples.
"""

import logging
from pathlib import Path

import numpy as np

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, hardlink_or_copy, list_dir
from workflow_lib.core.formatting import format_count
from workflow_lib.shards.cache import INPUT_IDS, CacheChunk, CacheManifest
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.tokens import MergeTokensJob

RELABELLED_SUFFIX = "-relabelled"
"""Ends the name of a chunk whose label ids were changed from those of its part to those of the whole split."""

log = logging.getLogger(__name__)


def merge_tokens(job: MergeTokensJob, context: JobContext) -> None:
    """Writes the manifest of the whole split. Parts that lack some of the split's labels get their ids renumbered."""
    (output,) = job.outputs(context.layout)
    parts = [part for part in map(CacheManifest.read, job.inputs(context.layout)) if part.shards]
    if not parts:
        raise ShardlineError(f"{job.split} has no record left. See its rejects.jsonl.")
    if len(dtypes := sorted({part.dtypes[INPUT_IDS] for part in parts})) > 1:
        fix = "Put the files of each type in a dataset of their own."
        raise ShardlineError(f"{job.split} has token ids of the types {' and '.join(dtypes)}. {fix}")
    for earlier in list_dir(output.parent, lambda name: RELABELLED_SUFFIX in name):
        earlier.unlink()
    labels = sorted({label for part in parts for label in part.labels})
    cache = CacheManifest.merge([_relabel(output.parent, part, labels) for part in parts])
    cache.write(output)
    log.info("%s: %s in %d parts.", job.split, format_count(cache.num_samples, "sample"), job.split.num_parts)


def _relabel(folder: Path, part: CacheManifest, labels: list[str]) -> CacheManifest:
    """Returns the part with ids that index `labels`. The part's own files stay as they are, for the next merge."""
    chunks = part.chunks
    if part.label_fields and part.labels != labels[: len(part.labels)]:
        CacheReader(folder, part).verify()
        new_ids = np.append(np.searchsorted(labels, part.labels), -1)  # the id -1, which means no label, stays
        chunks = [_relabel_chunk(folder, part, chunk, new_ids) for chunk in chunks]
    return part.model_copy(update={"labels": labels, "chunks": chunks})


def _relabel_chunk(folder: Path, part: CacheManifest, chunk: CacheChunk, new_ids: np.ndarray) -> CacheChunk:
    name, files = chunk.name + RELABELLED_SUFFIX, {}
    for old_file, digest in chunk.files.items():
        file = old_file if old_file in (chunk.corpus, chunk.tar) else name + old_file.removeprefix(chunk.name)
        if (field := file.removeprefix(f"{name}.").removesuffix(".bin")) in part.label_fields:
            values, stride = np.fromfile(folder / old_file, dtype=part.dtypes[field]), part.label_fields[field]
            values[::stride] = new_ids[values[::stride]]
            with atomic_file(folder / file) as target:
                target.write(values.tobytes())
            digest = digest_file(folder / file)
        elif file != old_file:
            hardlink_or_copy(folder / old_file, folder / file)
        files[file] = digest
    return chunk.model_copy(update={"name": name, "files": files})
