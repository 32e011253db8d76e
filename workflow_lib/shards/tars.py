"""Standard WebDataset tars, each with an index of where its samples start."""

import io
import json
import tarfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import numpy as np

from workflow_lib.core.digests import canonical_json, digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, remove_partials
from workflow_lib.core.records import Record, record_key
from workflow_lib.shards.manifest import MANIFEST, Manifest, Shard


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def index_path(shard: Path) -> Path:
    """An int64 array: the byte at which each sample's first header starts."""
    return shard.with_suffix(".index.npy")


def write_shard(path: Path, records: Iterable[Record]) -> Shard:
    """Headers carry no time or owner, so the same records give the same bytes."""
    remove_partials(path.parent, path.stem)
    offsets = []
    with atomic_file(path) as file, tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for record in records:
            offsets.append(tar.offset)
            payload = canonical_json(record.to_json()).encode()
            member = tarfile.TarInfo(f"{record_key(record.number)}.json")
            member.size = len(payload)
            tar.addfile(member, io.BytesIO(payload))
    with atomic_file(index_path(path)) as file:
        np.save(file, np.array(offsets, dtype="<i8"))
    return Shard(name=path.name, samples=len(offsets), bytes=path.stat().st_size, sha256=digest_file(path))


def read_shard(folder: Path, shard: Shard) -> Iterator[Record]:
    """Seeks by the index, after checking the shard against its manifest entry."""
    path = folder / shard.name
    if not path.is_file() or digest_file(path) != shard.sha256:
        raise ShardlineError(f"{path} is missing or damaged. {rebuild_advice(folder)}")
    with path.open("rb") as file:
        for offset in np.load(index_path(path)).tolist():
            file.seek(offset)
            member = tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "utf-8", "strict")
            yield Record.from_json(member.name.removesuffix(".json"), json.loads(file.read(member.size)))


def read_split(folder: Path) -> Generator[Record, None, None]:
    for shard in Manifest.read(folder / MANIFEST).shards:
        yield from read_shard(folder, shard)


def rebuild_advice(folder: Path) -> str:
    return f"Delete {folder} and rerun: it is rebuilt from the raw files, and no finished training is repeated."
