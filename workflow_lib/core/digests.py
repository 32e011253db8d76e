"""SHA-256 of files and values, and seeds derived from them."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from workflow_lib.core.files import list_visible_files

PACKAGE_DIR = Path(__file__).parent.parent
_CANONICAL_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def canonical_json(value: object) -> str:
    return _CANONICAL_ENCODER.encode(value)


def digest_value(value: object) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


def hash_text(text: str) -> int:
    """An int64, for finding equal texts among more than memory would hold."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest(), signed=True)


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_source(path: Path, sidecar_files: Iterable[Path] = ()) -> str:
    """Of a raw file or folder, together with the files that are read along with it. With none, the file's own."""
    own = "" if path.is_dir() else digest_file(path)
    whole, is_alone = hashlib.sha256(own.encode()), bool(own)
    for file in sidecar_files:
        name = os.path.relpath(file, path) if not own else ""  # a table holds its companions' names itself
        whole.update(os.fsencode(f"{name}\0{digest_file(file) if file.is_file() else 'missing'}\0"))
        is_alone = False
    return own if is_alone else whole.hexdigest()


def stat_signature(files: Iterable[Path]) -> tuple[str, float]:
    """A digest that changes whenever one of the files may have, and the time of the last change."""
    signature, changed = hashlib.sha256(), 0.0
    for file in files:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = file.stat()
            signature.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}".encode())
            changed = max(changed, status.st_ctime)
        signature.update(os.fsencode(f"{file.absolute()}\0"))
    return signature.hexdigest(), changed


def digest_folder(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): digest_file(path) for path in list_visible_files(folder)}


def find_changed_files(folder: Path, digests: dict[str, str]) -> list[str]:
    """The names that are missing, or no longer have their digest."""

    def is_intact(name: str) -> bool:
        return (folder / name).is_file() and digest_file(folder / name) == digests[name]

    with ThreadPoolExecutor() as pool:
        return [name for name, ok in zip(digests, pool.map(is_intact, digests), strict=True) if not ok]


def derive_seed(*parts: int | str) -> int:
    """Hashed, not added: seed 1 at epoch 2 must not repeat seed 2 at epoch 1."""
    return int(digest_value(parts)[:15], 16)
