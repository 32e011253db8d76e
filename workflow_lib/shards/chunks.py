"""A shard's records as chunks of a cache. Media, and ids that are read in place, are linked and never copied."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from workflow_lib.core.content import RecordContent
from workflow_lib.core.digests import digest_file
from workflow_lib.core.files import hardlink_or_copy, remove_partials, symlink_file
from workflow_lib.core.media import MediaContent, MediaItem
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import (
    CORPUS_SPANS_FIELD,
    INPUT_IDS,
    ITEM_NAME_FIELD,
    MEDIA_FIELD,
    CacheChunk,
    SampleFields,
)
from workflow_lib.shards.indexed import write_indexed_dataset
from workflow_lib.shards.manifest import RawFile, ShardInfo

MEDIA_DIGESTS_FIELD = "media_digests"
"""So that the media count in the cache's content."""
MEDIA_DTYPES = {MEDIA_FIELD: "int64", MEDIA_DIGESTS_FIELD: "int64", ITEM_NAME_FIELD: "uint8"}


def get_media(content: RecordContent) -> list[MediaItem]:
    return content.media if isinstance(content, MediaContent) else []


def encode_media_fields(record: Record) -> SampleFields:
    media = get_media(record.content)
    return {
        MEDIA_FIELD: [number for medium in media for number in (medium.offset, medium.size)],
        MEDIA_DIGESTS_FIELD: np.frombuffer(bytes.fromhex("".join(medium.digest for medium in media)), dtype="<i8"),
        ITEM_NAME_FIELD: np.frombuffer((record.item or "").encode(), dtype=np.uint8),
    }


def write_chunks(
    folder: Path,
    shards_dir: Path,
    shard: ShardInfo,
    records: Sequence[Record],
    encode: Callable[[list[Record]], Sequence[SampleFields]],
    dtypes: Mapping[str, str],
    sources: Sequence[RawFile],
) -> Iterator[CacheChunk]:
    """One chunk. Where the samples point into their raw files, one for each of those."""
    name, media = shard.name.removesuffix(".tar"), get_media(records[0].content) if records else []
    in_place = CORPUS_SPANS_FIELD in dtypes or any(medium.in_source for medium in media)
    for file, group in groupby(records, key=lambda record: record.file_index if in_place else 0):
        if not (samples := encode(list(group))):
            continue
        if in_place:
            raw = sources[file]
            symlink_file(Path(raw.name), folder / (link := f"corpus-{raw.sha256[:16]}.{'tar' if media else 'bin'}"))
            yield write_chunk(folder, f"{name}-{file:06d}", samples, dtypes, (link, raw.sha256))
        elif media:
            (folder / shard.name).unlink(missing_ok=True)
            hardlink_or_copy(shards_dir / shard.name, folder / shard.name)
            yield write_chunk(folder, name, samples, dtypes, (shard.name, shard.sha256))
        else:
            yield write_chunk(folder, name, samples, dtypes)


def write_chunk(
    folder: Path,
    name: str,
    samples: Sequence[SampleFields],
    dtypes: Mapping[str, str],
    linked_file: tuple[str, str] | None = None,
) -> CacheChunk:
    """`linked` is the name and digest of the file that `places` or `media` point into. Its bytes are not written."""
    corpus, tar = (
        linked_file[0] if linked_file and field in dtypes else None for field in (CORPUS_SPANS_FIELD, MEDIA_FIELD)
    )
    remove_partials(folder, f"{name}.")
    files = []
    for field, dtype in dtypes.items():
        sequences = [sample[field] for sample in samples]
        files += write_indexed_dataset(
            folder / f"{name}.{field}", sequences, dtype, write_values=not corpus or field != INPUT_IDS
        )
    digests = {file.name: digest_file(file) for file in files} | dict([linked_file] if linked_file else [])
    return CacheChunk(name=name, samples=len(samples), files=digests, corpus=corpus, tar=tar)
