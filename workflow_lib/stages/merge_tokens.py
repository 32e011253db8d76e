"""The `merge_tokens` stage: joins the token caches of a split's pieces into the cache of the whole split.

A piece is a file, a span of a file's lines, or several small files. A part is one parallel job's share of the pieces. A
chunk is the set of files that holds one shard's samples.
"""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, list_dir, remove_path
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.shards.cache import INPUT_IDS, MAX_STORED_LOCATIONS, CacheChunk, CacheManifest
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.manifest import PIECES_FOLDER
from workflow_lib.shards.pieces import compute_offsets, merge_pieces, sync_links
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.stamps import stamp_path
from workflow_lib.stages.jobs.tokens import EncodedPart, MergeTokensJob

PIECE_CACHE_SUFFIX = ".encoded.json"
"""Ends the name of the file that describes one piece's chunks."""

_Sources = dict[str, tuple[Path, str]]
"""Maps the name of each of a chunk's files to where its content lies, and to that content's digest."""

log = logging.getLogger(__name__)


def merge_tokens(job: MergeTokensJob, context: JobContext) -> None:
    """Writes the manifest of the token cache of a split that has several parts."""
    parts = job.inputs(context.layout)
    caches = [cache for part in parts for cache in EncodedPart.read(part).caches]
    cache = write_split_cache(job.split, context.layout, caches, job.outputs(context.layout)[0], parts)
    log.info("%s: %s in %d parts.", job.split, format_count(cache.num_samples, "sample"), job.split.num_parts)


def write_split_cache(
    split: DatasetSplit,
    layout: ResultsLayout,
    caches: Sequence[CacheManifest | None],
    output: Path,
    part_manifests: Sequence[Path] = (),
) -> CacheManifest:
    """Joins the caches of all a split's pieces, writes the result, and deletes the folder's files that none lists.

    The split's files are links to those of the pieces. A piece that lacks some labels gets its ids renumbered.
    """
    folder, pieces = output.parent, split.read_pieces(layout)
    located = [(cache, offsets) for cache, offsets in zip(caches, compute_offsets(pieces), strict=True) if cache]
    if not located:
        raise ShardlineError(f"{split} has no record left. See its rejects.jsonl.")
    if len(dtypes := sorted({cache.dtypes[INPUT_IDS] for cache, _ in located})) > 1:
        fix = "Put the files of each type in a dataset of their own."
        raise ShardlineError(f"{split} has token ids of the types {' and '.join(dtypes)}. {fix}")
    own = folder / PIECES_FOLDER
    kept = {name for cache, _ in located for name in cache.files} | {p.name + PIECE_CACHE_SUFFIX for p in pieces}
    for path in list_dir(own, lambda name: name not in kept):
        remove_path(path)

    manifest, chunks, links = merge_pieces(pieces), list[CacheChunk](), dict[str, Path]()
    own_shards = (shard.name.removesuffix(".tar") for piece in pieces for shard in piece.shards)
    names = {name: shard.name.removesuffix(".tar") for name, shard in zip(own_shards, manifest.shards, strict=True)}
    labels, counts, noted = list(manifest.labels), Counter[str](), dict[str, list[tuple[int, int]]]()
    for cache, offsets in located:
        for chunk in cache.chunks:
            sources = {file: (own / file, digest) for file, digest in chunk.files.items()}
            sources |= _relabel_chunk(own, cache, chunk, labels)
            chunks.append(_rename_chunk(chunk, sources, names, links).model_copy(update={"offsets": offsets}))
        counts.update(cache.counts)
        for issue, locations in cache.noted.items():
            first = noted.setdefault(issue, [])
            first += [(file + offsets.file, line) for file, line in locations[: MAX_STORED_LOCATIONS - len(first)]]
    others = {PIECES_FOLDER, *(path.name for part in part_manifests for path in (part, stamp_path(part)))}
    sync_links(folder, links, lambda name: name not in others)
    whole = {"sources": manifest.sources, "shards": manifest.shards, "labels": labels}
    merged = located[0][0].model_copy(update=whole | {"chunks": chunks, "counts": counts, "noted": noted})
    merged.write(output)
    return merged


def _rename_chunk(chunk: CacheChunk, sources: _Sources, names: Mapping[str, str], links: dict[str, Path]) -> CacheChunk:
    """Returns the chunk under the name that its shard has in the split, and adds its files to `links`."""
    shard = re.match(r"[^_]+_\d+", chunk.name)[0]  # type: ignore[index]
    files = {}
    for file, (path, digest) in sources.items():
        links[name := file.replace(shard, names[shard])], files[name] = path, digest
    tar = chunk.tar and chunk.tar.replace(shard, names[shard])
    return chunk.model_copy(update={"name": chunk.name.replace(shard, names[shard]), "files": files, "tar": tar})


def _relabel_chunk(folder: Path, piece: CacheManifest, chunk: CacheChunk, labels: list[str]) -> _Sources:
    """Writes copies of the chunk's files of label ids that index `labels`, unless the piece's own ids do already."""
    if not piece.label_fields or piece.labels == labels[: len(piece.labels)]:
        return {}
    CacheReader(folder, piece.model_copy(update={"chunks": [chunk]})).verify()
    new_ids, sources = np.append(np.searchsorted(labels, piece.labels), -1), {}  # the id -1, for no label, stays
    for field, stride in piece.label_fields.items():
        values = np.fromfile(folder / (name := f"{chunk.name}.{field}.bin"), dtype=piece.dtypes[field])
        values[::stride] = new_ids[values[::stride]]
        with atomic_file(copy := folder / f"{name}.relabelled") as file:
            file.write(values.tobytes())
        sources[name] = copy, digest_file(copy)
    return sources
