"""The samples of any WebDataset tar, with where each member's bytes lie."""

import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from workflow_lib.core import limits
from workflow_lib.shards.ustar import BLOCK, own_header

_END_OF_ARCHIVE = 2 * BLOCK
_MOST_PADDING = _END_OF_ARCHIVE + tarfile.RECORDSIZE
"""Writers fill up the last record. More zeros than that are room which a copy never filled."""


@dataclass(frozen=True, slots=True)
class Member:
    tar: Path
    suffix: str
    offset: int
    size: int

    def read(self) -> bytes:
        with self.tar.open("rb") as file:
            return self.read_from(file)

    def read_from(self, tar: BinaryIO) -> bytes:
        tar.seek(self.offset)
        return tar.read(self.size)


class TarSample(NamedTuple):
    key: str
    offset: int
    """Of its first header."""
    members: dict[str, Member]


class _Header(NamedTuple):
    name: str
    offset: int
    offset_data: int
    size: int


class BrokenTar(Exception):
    def __init__(self, key: str | None, message: str) -> None:
        super().__init__(message)
        self.key = key

    def place(self, tar: object) -> str:
        return str(tar) if self.key is None else f"{tar}, key {self.key}"


def read_samples(path: Path) -> Iterator[TarSample]:
    """Grouped as WebDataset groups them. Raises `BrokenTar` at the first fault in the structure."""
    seen: set[str] = set()
    sample: TarSample | None = None
    try:
        for header in _file_headers(path):
            folder, slash, name = header.name.rpartition("/")
            stem, _, suffix = name.partition(".")
            if not stem or not suffix:  # such as the `._` files that macOS adds
                continue
            if not sample or sample.key != folder + slash + stem:
                yield from [sample] if sample else []
                sample = TarSample(folder + slash + stem, header.offset, {})
                if sample.key in seen:
                    raise BrokenTar(sample.key, "appears twice: a sample's members must be adjacent, and keys unique")
                seen.add(sample.key)
            if (suffix := suffix.lower()) in sample.members:
                raise BrokenTar(sample.key, f"has two members named .{suffix}: keys must be unique")
            if header.size > limits.MEDIUM_BYTES:
                raise BrokenTar(sample.key, f"its .{suffix} has more than {limits.MEDIUM_BYTES:,} bytes")
            sample.members[suffix] = Member(path, suffix, header.offset_data, header.size)
    except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:  # tarfile trusts a header's sizes
        problem = "the tar is cut short or corrupt here" if sample else "is cut short, or no uncompressed tar"
        raise BrokenTar(sample.key if sample else None, f"{problem} ({error})") from None
    yield from [sample] if sample else []


def _file_headers(path: Path) -> Iterator[_Header | tarfile.TarInfo]:
    """tarfile takes over at the first header that is not one of ours, or at the end."""
    offset, end = 0, path.stat().st_size
    with path.open("rb") as file:
        while (own := own_header(file.read(BLOCK))) and (following := offset + BLOCK + own[1] + -own[1] % BLOCK) <= end:
            yield _Header(own[0], offset, offset + BLOCK, own[1])
            file.seek(offset := following)
        file.seek(offset)
        yield from _by_tarfile(file, end)


def _by_tarfile(file: BinaryIO, size: int) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for header in tar:
            if header.size < 0 or header.issparse():
                raise tarfile.ReadError(f"{header.name} is sparse, or has no size; write it without --sparse")
            yield from [header] if header.isfile() else []
        # tarfile stops in silence at a cut or at a bad header.
        file.seek(tar.offset)
        rest = file.read(_MOST_PADDING + 1)
        if len(rest) < _END_OF_ARCHIVE or any(rest[:_END_OF_ARCHIVE]):
            raise tarfile.ReadError(f"at byte {tar.offset:,}")
        # Another blocking factor pads to a multiple of a power of two, and by less than that.
        is_padding = len(rest) <= _MOST_PADDING or size - tar.offset - _END_OF_ARCHIVE < min(size & -size, 1 << 20)
        if any(rest) or not is_padding:
            raise tarfile.ReadError(f"readers stop at byte {tar.offset:,} of {size:,}")
