"""Unpacks zip and tar archives within limits, so that their members can be read like the files of a folder.

The standard library reads them, and not fsspec, which indexes a whole compressed tar before any limit can stop it.
"""

import errno
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from lzma import LZMAError
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, NamedTuple

from workflow_lib.core import limits
from workflow_lib.core.formatting import format_bytes
from workflow_lib.shards.tar_reader import TAR_ERRORS
from workflow_lib.sources.compression import DecompressionError, open_decompressed
from workflow_lib.sources.text import UnreadableFileError, uncompressed_suffix

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")
"""What `uncompressed_suffix` gives for an archive. Spreadsheets and NumPy's arrays are zip files under other names."""
_DAMAGE = (*TAR_ERRORS, zipfile.BadZipFile, zlib.error, LZMAError, EOFError, UnicodeError, NotImplementedError)


class _Member(NamedTuple):
    name: str
    size: int
    """The size that the archive declares, beyond which nothing is read."""
    is_regular: bool
    open: Callable[[], Any]


def is_archive(path: Path, name: str) -> bool:
    """Returns whether a file is a zip or a tar, compressed or not. `name` is its own name or its URL."""
    if uncompressed_suffix(name) not in (*ARCHIVE_SUFFIXES, "") or not path.is_file():
        return False
    with path.open("rb") as file, suppress(DecompressionError):
        start: bytes = open_decompressed(file).read(tarfile.BLOCKSIZE)
        return start.startswith((b"PK\x03\x04", b"PK\x05\x06")) or start[257:262] == b"ustar"
    return False


def unpack(path: Path, name: str, folder: Path, max_members: int | None = None) -> None:
    """Writes an archive's files into `folder`, or only the first `max_members`. `name` is its name in messages.

    Raises `UnreadableFileError` for damage, a link, a path outside the archive, or a size past the limits.
    """
    try:
        with closing(_iter_members(path, name)) as members:
            for member in islice(members, max_members):
                target = folder / _check_member(member, name)
                try:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    file = target.open("xb")
                except (FileExistsError, IsADirectoryError, NotADirectoryError):
                    raise UnreadableFileError(name, f"holds {member.name!r} twice. Pack it again.") from None
                with file, member.open() as source:
                    shutil.copyfileobj(source, file)
    except DecompressionError as error:
        raise UnreadableFileError(name, str(error)) from None
    except (*_DAMAGE, RuntimeError, OSError) as error:  # a RuntimeError says that it needs a password
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # the disk's fault, and not the archive's
            raise
        raise UnreadableFileError(name, f"cannot be unpacked ({error}). Copy it again, or unpack it.") from None


def check_unpacked_size(path: Path, name: str, size: int, num_members: int) -> None:
    """Raises `UnreadableFileError` if the archive at `path` declares more than the limits allow."""
    ratio, problem = limits.MAX_COMPRESSION_RATIO, None
    if size > limits.RATIO_EXEMPT_BYTES + ratio * path.stat().st_size:
        problem = f"unpacks to more than {ratio:,} times its size"
    elif size > limits.MAX_ARCHIVE_BYTES:
        problem = f"unpacks to more than {format_bytes(limits.MAX_ARCHIVE_BYTES)}"
    elif num_members > limits.MAX_ARCHIVE_MEMBERS:
        problem = f"has more than {limits.MAX_ARCHIVE_MEMBERS:,} members"
    if problem:
        raise UnreadableFileError(name, f"{problem}. If you trust it, unpack it, and name the folder.")


def _iter_members(path: Path, name: str) -> Generator[_Member, None, None]:
    """Yields the members that are not folders. Each one's size is checked before any of its bytes are unpacked."""
    with path.open("rb") as file:
        yield from _iter_zip_members(file, path, name) if file.read(2) == b"PK" else _iter_tar_members(file, path, name)


def _iter_zip_members(file: IO[bytes], path: Path, name: str) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        infos = archive.infolist()
        check_unpacked_size(path, name, sum(info.file_size for info in infos), len(infos))
        for info in infos:
            if not info.filename.endswith(("/", "\\")):
                is_regular = not stat.S_ISLNK(info.external_attr >> 16)
                yield _Member(info.filename, info.file_size, is_regular, partial(archive.open, info))


def _iter_tar_members(file: Any, path: Path, name: str) -> Iterator[_Member]:
    size, stream = 0, open_decompressed(file)
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for count, info in enumerate(archive, start=1):
            check_unpacked_size(path, name, size := size + info.size, count)
            if not info.isdir():
                yield _Member(info.name, info.size, info.isfile(), partial(archive.extractfile, info))
        # tarfile takes a damaged header, and a file that is cut between two members, for the archive's end.
        end = b"".join(iter(partial(archive.fileobj.read, tarfile.RECORDSIZE), b""))
        if not end or end.strip(b"\0"):
            raise tarfile.ReadError("it is cut short or damaged")


def _check_member(member: _Member, archive: str) -> PurePosixPath:
    """Returns the member's path inside the archive. Some Windows tools separate folders by backslashes."""
    path = PurePosixPath(member.name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(member.name).drive:
        raise UnreadableFileError(
            archive, f"names {member.name!r}, which lies outside it. Pack it with relative paths."
        )
    if not member.is_regular:
        raise UnreadableFileError(archive, f"holds {member.name!r}, which is a link or a device. Pack only real files.")
    if (
        not member.name.isprintable()
        or len(member.name.encode()) > 1000
        or any(len(p.encode()) > 255 for p in path.parts)
    ):
        raise UnreadableFileError(archive, f"holds {member.name[:80]!r}, which is no fit name for a file. Rename it.")
    return path
