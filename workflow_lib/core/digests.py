"""Computes SHA-256 digests of files and values, and derives seeds from them."""

import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.files import list_visible_files

PACKAGE_DIR = Path(__file__).parent.parent
"""The folder of the installed `workflow_lib` package."""
_CANONICAL_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def canonical_json(value: object) -> str:
    """Returns compact JSON with sorted keys, so that equal values give equal text."""
    return _CANONICAL_ENCODER.encode(value)


def digest_value(value: object) -> str:
    """Returns the hex SHA-256 of a value's canonical JSON."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


def hash_text(text: str) -> int:
    """Returns a signed 64-bit hash, for finding equal texts when the texts themselves would not fit in memory."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest(), signed=True)


def digest_file(path: Path, on_read: Callable[[int], object] = int) -> str:
    """Returns the hex SHA-256 of a file's bytes. `on_read` is called with the size of each block that has been read."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
            on_read(len(block))
    return digest.hexdigest()


def digest_source(path: Path, sidecar_files: Iterable[Path] = (), on_read: Callable[[int], object] = int) -> str:
    """Returns one digest for a raw file or folder and its sidecar files, such as the images that a table names.

    For a file without sidecar files, this is the file's plain SHA-256. A folder is not listed here: only the files
    that are passed in `sidecar_files` count, with their paths relative to the folder.
    """
    file_digest = "" if path.is_dir() else digest_file(path, on_read)
    combined, is_alone = hashlib.sha256(file_digest.encode()), bool(file_digest)
    for file in sidecar_files:
        name = "" if file_digest else os.path.relpath(file, path)  # a table already holds its sidecar files' names
        combined.update(os.fsencode(f"{name}\0{digest_file(file, on_read) if file.is_file() else 'missing'}\0"))
        is_alone = False
    return file_digest if is_alone else combined.hexdigest()


class StatSignature(NamedTuple):
    """Describes some files from their status alone."""

    digest: str
    """The digest of the files' paths, sizes, times and inodes."""
    changed: float
    """The latest ctime."""
    size: int
    """The bytes in all the files."""


def stat_signature(files: Iterable[Path]) -> StatSignature:
    """Returns what tells whether the files have changed. No file is read."""
    signature, changed, size = hashlib.sha256(), 0.0, 0
    for file in files:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = file.stat()
            signature.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}".encode())
            changed = max(changed, status.st_ctime)
            size += status.st_size if stat.S_ISREG(status.st_mode) else 0
        signature.update(os.fsencode(f"{file.absolute()}\0"))
    return StatSignature(signature.hexdigest(), changed, size)


def digest_folder(folder: Path) -> dict[str, str]:
    """Returns the SHA-256 of each visible file below a folder, by relative path."""
    return {str(path.relative_to(folder)): digest_file(path) for path in list_visible_files(folder)}


def find_changed_files(folder: Path, digests: dict[str, str]) -> list[str]:
    """Returns the names in `digests` whose file in `folder` is missing or has another digest."""

    def is_intact(name: str) -> bool:
        return (folder / name).is_file() and digest_file(folder / name) == digests[name]

    with ThreadPoolExecutor() as pool:
        return [name for name, ok in zip(digests, pool.map(is_intact, digests), strict=True) if not ok]


def derive_seed(*parts: int | str) -> int:
    """Returns a 60-bit seed. The parts are hashed, not added: seed 1 at epoch 2 must not repeat seed 2 at epoch 1."""
    return int(digest_value(parts)[:15], 16)
