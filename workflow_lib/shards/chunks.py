"""Writes a shard's records as chunks of a cache. Media and pre-tokenized corpora are linked, not encoded again.

The cache holds a split's tokenized samples. A chunk is a set of its files, with a ragged array for each field.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from workflow_lib.core.content import RecordContent
from workflow_lib.core.digests import digest_file
from workflow_lib.core.files import hardlink_or_copy, symlink_file
from workflow_lib.core.media import MediaContent, MediaItem
from workflow_lib.core.records import Record
from workflow_lib.shards import cache
from workflow_lib.shards.cache import CORPUS_SPANS_FIELD, MEDIA_FIELD, CacheChunk, SampleFields
from workflow_lib.shards.indexed import write_indexed_dataset
from workflow_lib.shards.manifest import RawFile, ShardInfo

MEDIA_DIGESTS_FIELD = "media_digests"
"""The cache field with a hash of each of a sample's media items, so that a changed image changes the cache's digest."""
MEDIA_DTYPES = {MEDIA_FIELD: "int64", MEDIA_DIGESTS_FIELD: "int64", cache.ITEM_NAME_FIELD: "uint8"}
"""The dtypes of the fields that `encode_media_fields` returns."""


_Link = tuple[str, str]
"""The name and digest of the corpus or tar that a chunk's samples point into."""


def get_media(content: RecordContent) -> list[MediaItem]:
    """Returns the content's media items, or an empty list for text."""
    return content.media if isinstance(content, MediaContent) else []


def encode_media_fields(record: Record) -> SampleFields:
    """Returns the cache fields that hold a record's name, and the byte ranges and digests of its media."""
    media = get_media(record.content)
    return {
        MEDIA_FIELD: [number for item in media for number in (item.offset, item.size)],
        MEDIA_DIGESTS_FIELD: np.frombuffer(bytes.fromhex("".join(item.digest for item in media)), dtype="<i8"),
        cache.ITEM_NAME_FIELD: np.frombuffer((record.item or "").encode(), dtype=np.uint8),
    }


def write_chunks(
    folder: Path,
    shards_dir: Path,
    shard: ShardInfo,
    records: Sequence[Record],
    encode: Callable[[Sequence[Record]], Sequence[SampleFields]],
    dtypes: Mapping[str, str],
    sources: Sequence[RawFile],
) -> Iterator[CacheChunk]:
    """Encodes one shard's records, writes them into `folder`, and yields the chunks.

    There is one chunk, or one for each raw file if the samples point into the raw files, which `sources` lists.
    The tar with the media, or the pre-tokenized corpus, is linked into `folder`.
    """
    name, media = shard.name.removesuffix(".tar"), get_media(records[0].content) if records else []
    in_raw_files = CORPUS_SPANS_FIELD in dtypes or any(item.in_source for item in media)
    by_file = ((file, list(group)) for file, group in groupby(records, key=lambda record: record.file_index))
    for file, group in by_file if in_raw_files else [(0, records)]:
        if not (group and (samples := encode(group))):
            continue
        if in_raw_files:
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
    folder: Path, name: str, samples: Sequence[SampleFields], dtypes: Mapping[str, str], link: _Link | None = None
) -> CacheChunk:
    """Writes each field of the samples as `NAME.FIELD.bin` and `.idx`, and returns the chunk's description.

    `link` is the name and digest of a corpus or tar in `folder`. The tokens or media that it holds are not written.
    """
    corpus, tar = (link[0] if link and field in dtypes else None for field in (CORPUS_SPANS_FIELD, MEDIA_FIELD))
    files = []
    for field, dtype in dtypes.items():
        sequences, write_values = [sample[field] for sample in samples], not corpus or field != cache.INPUT_IDS
        files += write_indexed_dataset(folder / f"{name}.{field}", sequences, dtype, write_values)
    digests = {file.name: digest_file(file) for file in files} | dict([link] if link else [])
    return CacheChunk(name=name, samples=len(samples), files=digests, corpus=corpus, tar=tar)
