"""Writes and reads Shardline's shards: standard WebDataset tars, each with an index of where its samples start."""

import json
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tarfile import BLOCKSIZE
from typing import BinaryIO

import numpy as np

from workflow_lib.core.content import PlainText
from workflow_lib.core.digests import canonical_json, digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file
from workflow_lib.core.media import MediaContent, MediaItem, RobotStep
from workflow_lib.core.records import Record, format_record_key
from workflow_lib.core.text_batch import RecordStream, TextBatch
from workflow_lib.media.arrays import encode_array
from workflow_lib.shards.manifest import MANIFEST_FILE, PIECES_FOLDER, Manifest, ShardInfo
from workflow_lib.shards.tar_headers import build_end, build_header, count_padding, parse_header


def shard_name(number: int) -> str:
    """Returns the file name of the shard with this number."""
    return f"shard-{number:06d}.tar"


def index_path(shard: Path) -> Path:
    """Returns the path of a shard's index, an int64 array of the byte at which each sample's first header starts."""
    return shard.with_suffix(".index.npy")


def build_sidecar_members(content: MediaContent) -> dict[str, bytes]:
    """Returns the members, by suffix, that other tools expect beside media, such as `txt`. They repeat the record.

    There are none if the media stay in the raw file.
    """
    if any(item.in_source for item in content.media):
        return {}
    if not isinstance(content, RobotStep):
        return {"txt": content.text.encode()}
    vectors = {f"{name}.npy": np.array(getattr(content, name), dtype=np.float32) for name in ("pose", "action")}
    return {name: encode_array(vector) for name, vector in vectors.items()} | {"instruction.txt": content.text.encode()}


class _TarWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, 0

    def add(self, name: str, payload: bytes) -> int:
        """Writes one member, and returns its payload's offset."""
        offset, padding = self.size + BLOCKSIZE, bytes(count_padding(len(payload)))
        self._file.writelines((build_header(name, len(payload)), payload, padding))
        self.size = offset + len(payload) + len(padding)
        return offset

    def add_batch(self, batch: TextBatch, key_prefix: str) -> list[int]:
        """Writes a member for each record, and returns the offsets of their headers."""
        from workflow_lib.shards.text_tars import format_members

        data, sizes = format_members(batch, key_prefix)
        self._file.write(data.data)
        self.size += len(data)
        return list((self.size - sizes[::-1].cumsum()[::-1]).tolist())


def write_shard(path: Path, records: RecordStream, key_prefix: str = "") -> ShardInfo:
    """Writes the records as a tar, with its index. Headers have no time or owner, so equal records give equal bytes."""
    offsets = []
    with atomic_file(path) as file:
        writer = _TarWriter(file)
        for record in records:
            if isinstance(record, TextBatch):
                offsets += writer.add_batch(record, key_prefix)
            else:
                offsets.append(writer.size)
                _add_record(writer, key_prefix + format_record_key(record.index), record)
        file.write(build_end(writer.size))
    with atomic_file(index_path(path)) as file:
        np.save(file, np.array(offsets, dtype="<i8"))
    return ShardInfo(name=path.name, samples=len(offsets), bytes=path.stat().st_size, sha256=digest_file(path))


def _add_record(writer: _TarWriter, key: str, record: Record) -> None:
    """Writes one record's members. The JSON comes last, since it holds the offsets of the media."""
    if isinstance(content := record.content, MediaContent):
        media = [
            item if item.in_source else replace(item, offset=writer.add(f"{key}.{item.member}", item.payload))
            for item in content.media
        ]
        for suffix, payload in build_sidecar_members(content).items():
            writer.add(f"{key}.{suffix}", payload)
        record = replace(record, content=replace(content, media=media))
    writer.add(f"{key}.json", canonical_json(record.to_json()).encode())


def read_shard(folder: Path, shard: ShardInfo) -> Generator[Record, None, None]:
    """Yields a shard's records. Raises if the shard is missing or differs from its digest."""
    _check_digest(folder, shard)
    yield from read_records(folder, shard)


def load_shard(folder: Path, shard: ShardInfo) -> Sequence[Record]:
    """Returns what `read_shard` yields. Plain text comes as one `TextBatch`."""
    _check_digest(folder, shard)
    batches = list(iter_text_batches(folder, shard))
    if not batches or sum(map(len, batches)) < shard.samples:
        return list(read_records(folder, shard))
    from workflow_lib.shards.text_tars import concat_batches

    return concat_batches(batches)


def iter_text_batches(folder: Path, shard: ShardInfo) -> Iterator[TextBatch]:
    """Yields a shard's records in batches, for as long as they are valid plain text. The caller reads the rest."""
    try:
        (first,) = read_records(folder, shard, slice(1))
    except (OSError, ValueError, KeyError, TypeError, EOFError):  # reading the rest reports the damage
        return
    if isinstance(first.content, PlainText):
        from workflow_lib.shards.text_tars import read_text_batches  # other kinds of record need no Arrow

        for batch in read_text_batches(folder / shard.name, index_path(folder / shard.name)):
            yield replace(batch, origins=batch.origins + np.array([*shard.offsets, 0]))


def _check_digest(folder: Path, shard: ShardInfo) -> None:
    if not (path := folder / shard.name).is_file() or digest_file(path) != shard.sha256:
        raise ShardlineError(f"{path} is missing or damaged. {format_rebuild_hint(folder)}")


def read_records(folder: Path, shard: ShardInfo, record_slice: slice = slice(None)) -> Iterator[Record]:
    """Yields a shard's records, or a slice of them, without reading their media or checking the digest."""
    with (path := folder / shard.name).open("rb") as file:
        for offset in np.load(index_path(path))[record_slice].tolist():
            file.seek(offset)
            name, size = parse_header(file.read(BLOCKSIZE))
            while not name.endswith(".json"):
                file.seek(size + count_padding(size), os.SEEK_CUR)
                name, size = parse_header(file.read(BLOCKSIZE))
            yield shard.offsets.apply(
                Record.from_json(name.removesuffix(".json"), json.loads(file.read(size).decode()))
            )


def read_split(folder: Path) -> Generator[Record, None, None]:
    """Yields the records of all the shards that the folder's manifest lists."""
    for shard in Manifest.read(folder / MANIFEST_FILE).shards:
        yield from read_shard(folder, shard)


def read_medium(medium: MediaItem, shard: Path, raw_file: str) -> bytes:
    """Returns a media item's bytes, from the shard or, if the item was not copied there, from its raw file."""
    with (Path(raw_file) if medium.in_source else shard).open("rb") as file:
        file.seek(medium.offset)
        return file.read(medium.size)


def find_item_name(folder: Path, shards: Sequence[ShardInfo], file: int, line: int) -> str | None:
    """Returns a record's name within its folder or tar, such as an image's path, for a message. None if it has none.

    The record is looked up in the shards by the index of its raw `file` and its `line` there.
    """
    with suppress(OSError, ValueError, KeyError, EOFError):  # damage is reported by another finding
        for shard in shards:
            (last,) = read_records(folder, shard, slice(-1, None))
            if last.item is None:
                return None
            if (last.file_index, last.line) >= (file, line):
                records = read_records(folder, shard)
                matches = (record for record in records if (record.file_index, record.line) == (file, line))
                return next((record.item for record in matches), None)
    return None


def format_rebuild_hint(folder: Path) -> str:
    """Returns the sentence that tells a user how to rebuild a damaged folder of shards."""
    folder = folder.parent if folder.name == PIECES_FOLDER else folder
    return f"Delete {folder} and rerun: it is rebuilt from the raw files, and no finished training is repeated."
