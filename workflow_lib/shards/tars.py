"""Standard WebDataset tars, each with an index of where its samples start."""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from workflow_lib.core.digests import canonical_json, digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, remove_partials
from workflow_lib.core.media import MediaContent, Medium, RobotStep
from workflow_lib.core.records import Record, record_key
from workflow_lib.media.arrays import encode_array
from workflow_lib.shards.manifest import MANIFEST, Manifest, Shard
from workflow_lib.shards.ustar import BLOCK, TarWriter, parse_header


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def index_path(shard: Path) -> Path:
    """An int64 array: the byte at which each sample's first header starts."""
    return shard.with_suffix(".index.npy")


def plain_members(content: MediaContent) -> dict[str, bytes]:
    """What other tools look for beside the media. It is all in the record too."""
    if any(medium.in_source for medium in content.media):
        return {}
    if not isinstance(content, RobotStep):
        return {"txt": content.text.encode()}
    vectors = {f"{name}.npy": np.array(getattr(content, name), dtype=np.float32) for name in ("pose", "action")}
    return {name: encode_array(vector) for name, vector in vectors.items()} | {"instruction.txt": content.text.encode()}


def write_shard(path: Path, records: Iterable[Record]) -> Shard:
    """Headers carry no time or owner, so the same records give the same bytes."""
    remove_partials(path.parent, path.stem)
    offsets = []
    with atomic_file(path) as file:
        tar = TarWriter(file.write)
        for record in records:
            offsets.append(tar.offset)
            _add_record(tar, record)
        tar.finish()
    with atomic_file(index_path(path)) as file:
        np.save(file, np.array(offsets, dtype="<i8"))
    return Shard(name=path.name, samples=len(offsets), bytes=path.stat().st_size, sha256=digest_file(path))


def _add_record(tar: TarWriter, record: Record) -> None:
    """The JSON comes last, since it says where the media lie."""
    key = record_key(record.number)
    if isinstance(content := record.content, MediaContent):
        media = [
            each if each.in_source else replace(each, offset=tar.add(f"{key}.{each.member}", each.payload))
            for each in content.media
        ]
        for suffix, payload in plain_members(content).items():
            tar.add(f"{key}.{suffix}", payload)
        record = replace(record, content=replace(content, media=media))
    tar.add(f"{key}.json", canonical_json(record.to_json()).encode())


def read_shard(folder: Path, shard: Shard) -> Iterator[Record]:
    """After checking the shard against its manifest entry."""
    path = folder / shard.name
    if not path.is_file() or digest_file(path) != shard.sha256:
        raise ShardlineError(f"{path} is missing or damaged. {rebuild_advice(folder)}")
    yield from read_records(path)


def read_records(path: Path, chosen: slice = slice(None)) -> Iterator[Record]:
    """Seeks by the index, and passes over the media."""
    with path.open("rb") as file:
        for offset in np.load(index_path(path))[chosen].tolist():
            while True:
                file.seek(offset)
                name, size = parse_header(file.read(BLOCK))
                if name.endswith(".json"):
                    break
                offset += BLOCK + size + -size % BLOCK
            yield Record.from_json(name.removesuffix(".json"), json.loads(file.read(size).decode()))


def read_split(folder: Path) -> Generator[Record, None, None]:
    for shard in Manifest.read(folder / MANIFEST).shards:
        yield from read_shard(folder, shard)


def read_medium(medium: Medium, shard: Path, raw_file: str) -> bytes:
    with (Path(raw_file) if medium.in_source else shard).open("rb") as file:
        file.seek(medium.offset)
        return file.read(medium.size)


def item_at(folder: Path, shards: Sequence[Shard], file: int, line: int) -> str | None:
    """The `item` of the record from that line, for a message."""
    try:
        for path in (folder / shard.name for shard in shards):
            (last,) = read_records(path, slice(-1, None))
            if last.item is None:
                return None
            if (last.file, last.line) >= (file, line):
                return next((each.item for each in read_records(path) if (each.file, each.line) == (file, line)), None)
    except (OSError, ValueError, KeyError, EOFError):  # damage has a finding of its own
        pass
    return None


def rebuild_advice(folder: Path) -> str:
    return f"Delete {folder} and rerun: it is rebuilt from the raw files, and no finished training is repeated."
