"""Standard WebDataset tars, each with an index of where its samples start."""

import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tarfile import BLOCKSIZE, LENGTH_NAME, TarError, TarInfo

import numpy as np

from workflow_lib.core.digests import canonical_json, digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, remove_partials
from workflow_lib.core.media import MediaContent, MediaItem, RobotStep
from workflow_lib.core.records import Record, format_record_key
from workflow_lib.media.arrays import encode_array
from workflow_lib.shards.manifest import MANIFEST_FILE, Manifest, ShardInfo
from workflow_lib.shards.webdataset_import import TarWriter

_FIXED_HEADER = {"user": "", "group": "", "mode": 0o644, "mtime": 0}


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def index_path(shard: Path) -> Path:
    """An int64 array: the byte at which each sample's first header starts."""
    return shard.with_suffix(".index.npy")


def build_sidecar_members(content: MediaContent) -> dict[str, bytes]:
    """What other tools look for beside the media. It is all in the record too."""
    if any(medium.in_source for medium in content.media):
        return {}
    if not isinstance(content, RobotStep):
        return {"txt": content.text.encode()}
    vectors = {f"{name}.npy": np.array(getattr(content, name), dtype=np.float32) for name in ("pose", "action")}
    return {name: encode_array(vector) for name, vector in vectors.items()} | {"instruction.txt": content.text.encode()}


def write_shard(path: Path, records: Iterable[Record]) -> ShardInfo:
    """Headers carry no time or owner, so the same records give the same bytes."""
    remove_partials(path.parent, path.stem)
    offsets = []
    with atomic_file(path) as file, TarWriter(file, encoder=False, keep_meta=True, **_FIXED_HEADER) as writer:
        for record in records:
            offsets.append(writer.tarstream.offset)
            _add_record(writer, record)
    with atomic_file(index_path(path)) as file:
        np.save(file, np.array(offsets, dtype="<i8"))
    return ShardInfo(name=path.name, samples=len(offsets), bytes=path.stat().st_size, sha256=digest_file(path))


def _add_record(writer: TarWriter, record: Record) -> None:
    """The JSON comes last, since it says where the media lie."""
    key = format_record_key(record.index)
    if isinstance(content := record.content, MediaContent):
        media = [
            each if each.in_source else replace(each, offset=_add_member(writer, key, each.member, each.payload))
            for each in content.media
        ]
        for suffix, payload in build_sidecar_members(content).items():
            _add_member(writer, key, suffix, payload)
        record = replace(record, content=replace(content, media=media))
    _add_member(writer, key, "json", canonical_json(record.to_json()).encode())


def _add_member(writer: TarWriter, key: str, suffix: str, payload: bytes) -> int:
    """Writes one member, and returns the offset of its payload. A whole sample would be sorted by suffix."""
    if len(f"{key}.{suffix}".encode()) > LENGTH_NAME:
        raise ShardlineError(f"'{key}.{suffix}' is too long for a name in a tar. Shorten the field that it is from.")
    offset: int = writer.tarstream.offset + BLOCKSIZE
    writer.write({"__key__": key, suffix: payload})
    return offset


def read_shard(folder: Path, shard: ShardInfo) -> Iterator[Record]:
    """After checking the shard against its manifest entry."""
    path = folder / shard.name
    if not path.is_file() or digest_file(path) != shard.sha256:
        raise ShardlineError(f"{path} is missing or damaged. {format_rebuild_hint(folder)}")
    yield from read_records(path)


def read_records(path: Path, record_slice: slice = slice(None)) -> Iterator[Record]:
    """Seeks by the index, and passes over the media."""
    with path.open("rb") as file:
        for offset in np.load(index_path(path))[record_slice].tolist():
            file.seek(offset)
            while not (member := TarInfo.frombuf(file.read(BLOCKSIZE), "utf-8", "strict")).name.endswith(".json"):
                file.seek(member.size + -member.size % BLOCKSIZE, os.SEEK_CUR)
            yield Record.from_json(member.name.removesuffix(".json"), json.loads(file.read(member.size).decode()))


def read_split(folder: Path) -> Generator[Record, None, None]:
    for shard in Manifest.read(folder / MANIFEST_FILE).shards:
        yield from read_shard(folder, shard)


def read_medium(medium: MediaItem, shard: Path, raw_file: str) -> bytes:
    with (Path(raw_file) if medium.in_source else shard).open("rb") as file:
        file.seek(medium.offset)
        return file.read(medium.size)


def find_item_name(folder: Path, shards: Sequence[ShardInfo], file: int, line: int) -> str | None:
    """The `item` of the record from that line, for a message."""
    try:
        for path in (folder / shard.name for shard in shards):
            (last,) = read_records(path, slice(-1, None))
            if last.item is None:
                return None
            if (last.file_index, last.line) >= (file, line):
                return next(
                    (each.item for each in read_records(path) if (each.file_index, each.line) == (file, line)), None
                )
    except (OSError, ValueError, KeyError, EOFError, TarError):  # damage has a finding of its own
        pass
    return None


def format_rebuild_hint(folder: Path) -> str:
    return f"Delete {folder} and rerun: it is rebuilt from the raw files, and no finished training is repeated."
