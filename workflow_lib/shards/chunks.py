"""A shard's records as chunks of a cache. Media, and ids that are read in place, are linked and never copied."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from workflow_lib.core.content import Content
from workflow_lib.core.digests import digest_file
from workflow_lib.core.files import link_file, remove_partials, symlink_file
from workflow_lib.core.media import MediaContent, Medium
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, ITEM, MEDIA, PLACES, Chunk, Fields
from workflow_lib.shards.indexed import write_indexed
from workflow_lib.shards.manifest import RawFile, Shard

MEDIA_DIGESTS = "media_digests"
"""So that the media count in the cache's content."""
MEDIA_DTYPES = {MEDIA: "int64", MEDIA_DIGESTS: "int64", ITEM: "uint8"}


def media_of(content: Content) -> list[Medium]:
    return content.media if isinstance(content, MediaContent) else []


def media_fields(record: Record) -> Fields:
    media = media_of(record.content)
    return {
        MEDIA: [number for medium in media for number in (medium.offset, medium.size)],
        MEDIA_DIGESTS: np.frombuffer(bytes.fromhex("".join(medium.digest for medium in media)), dtype="<i8"),
        ITEM: np.frombuffer((record.item or "").encode(), dtype=np.uint8),
    }


def write_chunks(
    folder: Path,
    shards: Path,
    shard: Shard,
    records: Sequence[Record],
    encode: Callable[[list[Record]], Sequence[Fields]],
    dtypes: Mapping[str, str],
    sources: Sequence[RawFile],
) -> Iterator[Chunk]:
    """One chunk. Where the samples point into their raw files, one for each of those."""
    name, media = shard.name.removesuffix(".tar"), media_of(records[0].content) if records else []
    in_place = PLACES in dtypes or any(medium.in_source for medium in media)
    for file, group in groupby(records, key=lambda record: record.file if in_place else 0):
        if not (samples := encode(list(group))):
            continue
        if in_place:
            raw = sources[file]
            symlink_file(Path(raw.name), folder / (link := f"corpus-{raw.sha256[:16]}.{'tar' if media else 'bin'}"))
            yield write_chunk(folder, f"{name}-{file:06d}", samples, dtypes, (link, raw.sha256))
        elif media:
            (folder / shard.name).unlink(missing_ok=True)
            link_file(shards / shard.name, folder / shard.name)
            yield write_chunk(folder, name, samples, dtypes, (shard.name, shard.sha256))
        else:
            yield write_chunk(folder, name, samples, dtypes)


def write_chunk(
    folder: Path, name: str, samples: Sequence[Fields], dtypes: Mapping[str, str], linked: tuple[str, str] | None = None
) -> Chunk:
    """`linked` is the name and digest of the file that `places` or `media` point into. Its bytes are not written."""
    corpus, tar = (linked[0] if linked and field in dtypes else None for field in (PLACES, MEDIA))
    remove_partials(folder, f"{name}.")
    files = []
    for field, dtype in dtypes.items():
        sequences = [sample[field] for sample in samples]
        files += write_indexed(folder / f"{name}.{field}", sequences, dtype, values=not corpus or field != INPUT_IDS)
    digests = {file.name: digest_file(file) for file in files} | dict([linked] if linked else [])
    return Chunk(name=name, samples=len(samples), files=digests, corpus=corpus, tar=tar)
