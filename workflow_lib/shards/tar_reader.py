"""Lists the samples of any WebDataset tar, with the byte range of each member, and checks the tar's structure."""

import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from workflow_lib.core import limits
from workflow_lib.shards.tar_headers import build_end, build_header, count_padding, parse_header

TAR_ERRORS = (tarfile.TarError, ValueError, OverflowError, MemoryError)
"""What tarfile raises for a damaged tar, since it trusts the sizes in a header."""
_END_OF_ARCHIVE = 2 * tarfile.BLOCKSIZE
_MAX_PADDING = _END_OF_ARCHIVE + tarfile.RECORDSIZE
"""Tar writers pad the last record with zeros. More zeros than this are space that an unfinished copy never filled."""


@dataclass(slots=True)  # a frozen one takes three times as long to make
class TarMember:
    """Says where the bytes of one file lie within a tar."""

    tar: Path
    suffix: str
    """The part of the file's name after the sample's key, in lower case, such as `jpg` or `pose.npy`."""
    offset: int
    """The byte of the tar at which the file's content starts, after its header."""
    size: int

    def read(self) -> bytes:
        """Opens the tar, and returns the member's bytes."""
        with self.tar.open("rb") as file:
            return self.read_from(file)

    def read_from(self, tar: BinaryIO) -> bytes:
        """Returns the member's bytes from the already open tar."""
        tar.seek(self.offset)
        return tar.read(self.size)


class TarSample(NamedTuple):
    """Holds the members of a tar that share one key, by their suffix."""

    key: str
    offset: int
    """The byte at which the sample's first header starts."""
    members: dict[str, TarMember]


class CorruptTarError(Exception):
    """Raised for a fault in a tar's structure. `key` is the sample at the fault, or None if none was reached."""

    def __init__(self, key: str | None, message: str) -> None:
        super().__init__(message)
        self.key = key

    def location(self, tar: object) -> str:
        """Formats the fault's location for a message, given the tar's name."""
        return str(tar) if self.key is None else f"{tar}, key {self.key}"


def read_tar_samples(path: Path) -> Iterator[TarSample]:
    """Yields a tar's samples as webdataset groups them. Raises `CorruptTarError` at the first structural fault."""
    from workflow_lib.shards.webdataset_import import base_plus_ext, group_by_keys  # only conversion needs it

    seen_keys, key = set[str](), None

    def entries() -> Iterator[dict[str, Any]]:
        """Gives webdataset each header in place of the payload, which is read only when it is needed."""
        nonlocal key
        for header in _file_headers(path):
            stem, suffix = base_plus_ext(header.name)
            if not suffix or header.name.rpartition("/")[2].startswith("."):  # such as the `._` files of macOS
                continue
            if stem != key and stem in seen_keys:
                raise CorruptTarError(stem, "appears twice: a sample's members must be adjacent, and keys unique")
            seen_keys.add(key := stem)
            if header.size > limits.MAX_MEDIA_BYTES:
                raise CorruptTarError(key, f"its .{suffix} has more than {limits.MAX_MEDIA_BYTES:,} bytes")
            yield {"fname": header.name, "data": header, "__url__": str(path)}

    def refuse_duplicate(_: Exception) -> bool:
        raise CorruptTarError(key, "has two members with the same suffix: keys must be unique")

    try:
        for sample in group_by_keys(entries(), handler=refuse_duplicate):
            headers = {suffix: value for suffix, value in sample.items() if isinstance(value, tarfile.TarInfo)}
            members = {suffix: TarMember(path, suffix, info.offset_data, info.size) for suffix, info in headers.items()}
            yield TarSample(sample["__key__"], min(header.offset for header in headers.values()), members)
    except TAR_ERRORS as error:
        problem = "the tar is cut short or corrupt here" if key else "is cut short, or no uncompressed tar"
        raise CorruptTarError(key, f"{problem} ({error})") from None


def read_own_samples(path: Path) -> list[TarSample] | None:
    """Returns what `read_tar_samples` would, but sooner, for an intact tar that Shardline wrote. Else returns None."""
    samples, offset = list[TarSample](), 0
    with path.open("rb") as file, suppress(ValueError):
        while (header := file.read(tarfile.BLOCKSIZE))[:1].strip(b"\0"):
            name, size = parse_header(header)
            key, _, suffix = name.partition(".")
            if not samples or key != samples[-1].key:
                samples.append(TarSample(key, offset, {}))
            if header != build_header(name, size) or size < 0 or (suffix := suffix.lower()) in samples[-1].members:
                return None
            samples[-1].members[suffix] = TarMember(path, suffix, offset + tarfile.BLOCKSIZE, size)
            offset = file.seek(offset + tarfile.BLOCKSIZE + size + count_padding(size))
        has_end = header + file.read(_MAX_PADDING) == build_end(offset)
        return samples if has_end and len({sample.key for sample in samples}) == len(samples) else None
    return None


def _file_headers(path: Path) -> Iterator[tarfile.TarInfo]:
    """Yields the headers of the tar's regular files, and raises unless the tar has a proper end."""
    size = path.stat().st_size
    with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for header in tar:
            if header.size < 0 or header.issparse():
                raise tarfile.ReadError(f"{header.name} is sparse, or has no size; write it without --sparse")
            if header.isfile():
                yield header
        # tarfile stops silently where the file is truncated, or at a bad header.
        file.seek(tar.offset)
        rest = file.read(_MAX_PADDING + 1)
        if len(rest) < _END_OF_ARCHIVE or any(rest[:_END_OF_ARCHIVE]):
            raise tarfile.ReadError(f"at byte {tar.offset:,}")
        # Another blocking factor pads to a multiple of a power of two, and by less than that.
        is_padding = len(rest) <= _MAX_PADDING or size - tar.offset - _END_OF_ARCHIVE < min(size & -size, 1 << 20)
        if any(rest) or not is_padding:
            raise tarfile.ReadError(f"readers stop at byte {tar.offset:,} of {size:,}")
