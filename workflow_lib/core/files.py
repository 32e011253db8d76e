"""Writes files and folders atomically, lists folders, and sets permissions."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
"""Ends the name of a temporary file or folder that is still being written."""
GROUP_OTHER_PERMISSIONS = stat.S_IRWXG | stat.S_IRWXO
"""The mode bits of the group and of others, which a private file lacks."""


def make_partial_path(path: Path) -> Path:
    """Returns a hidden, unique temporary name in the same folder as `path`."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which is flushed to disk and renamed to `path` if the block succeeds.

    Renaming, unlike rewriting in place, also leaves any hard links to the old file unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = make_partial_path(path)
    try:
        with partial.open("wb", buffering=1 << 20) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def atomic_write_text(path: Path, text: str) -> None:
    """Writes UTF-8 text to `path`, so that readers see either the old file or the complete new one."""
    with atomic_file(path) as file:
        file.write(text.encode())


@contextmanager
def atomic_folder(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yields a temporary folder, which is renamed to `path` if the block succeeds.

    With `replace=False`, a folder that another process finished first is kept, and the new one is discarded.
    """
    partial = make_partial_path(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        if replace:
            remove_folder(path)
        try:
            partial.rename(path)
        except OSError:
            if replace or not path.is_dir():
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Deletes a folder if it exists. It is renamed first, so that a kill cannot leave half of it under its name."""
    if path.exists():
        shutil.rmtree(path.rename(make_partial_path(path)))


def remove_path(path: Path) -> None:
    """Deletes a file, a link or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path, prefix: str = "") -> None:
    """Deletes the temporary files and folders that killed writers left for names that start with `prefix`.

    The caller must be the only writer of those names.
    """
    for path in list_dir(folder):
        if path.name.startswith(f".{prefix}") and path.name.endswith(PARTIAL_SUFFIX):
            remove_path(path)


def list_dir(folder: Path, name_filter: Callable[[str], bool] = bool) -> list[Path]:
    """Returns a folder's sorted entries, or none for a missing folder. Uses scandir, since glob hangs on DAOS."""
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in entries if name_filter(entry.name))
    except FileNotFoundError:
        return []


def iter_visible_files(folder: Path) -> Iterator[Path]:
    """Yields every file below a folder in sorted order, without the hidden ones that editors and file managers leave.

    To save memory in a large folder, only the names are held, and not their paths.
    """
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if not entry.name.startswith("."))
    except FileNotFoundError:
        return
    for path in map(folder.joinpath, names):
        yield from iter_visible_files(path) if path.is_dir() else [path]


def list_visible_files(folder: Path) -> list[Path]:
    """Returns every file below a folder in sorted order, without hidden files and folders."""
    return list(iter_visible_files(folder))


def copy_file(source: Path, target: Path) -> None:
    """Copies a file's bytes atomically."""
    with source.open("rb") as original, atomic_file(target) as copy:
        shutil.copyfileobj(original, copy)


def hardlink_or_copy(source: Path, target: Path) -> None:
    """Makes `target` a hard link to `source`, or a copy where the filesystem refuses the link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve() if source.is_symlink() else source, target)
    except OSError:
        copy_file(source, target)


def symlink_file(source: Path, target: Path) -> None:
    """Atomically points `target` at a file too large to copy, which may be another user's or on another filesystem."""
    target.parent.mkdir(parents=True, exist_ok=True)
    (link := make_partial_path(target)).symlink_to(source.resolve())
    link.replace(target)


def link_file(source: Path, target: Path) -> None:
    """Hard-links a file. A symlink stays a symlink, so that a corpus that is read in place is not copied."""
    (symlink_file if source.is_symlink() else hardlink_or_copy)(source, target)


def fsync_path(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private(path: Path) -> None:
    """Removes group and other permissions from a file, or from a folder and its content. Creates a missing folder."""
    if not path.exists():
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.stat().st_mode & GROUP_OTHER_PERMISSIONS:
        return
    below = [Path(folder, name) for folder, folders, files in os.walk(path) for name in (*folders, *files)]
    for entry in [*below, path]:  # the folder last, so that an interrupted call is made again
        with suppress(FileNotFoundError):  # another job may be writing there
            if not entry.is_symlink():
                entry.chmod(stat.S_IMODE(entry.stat().st_mode) & ~GROUP_OTHER_PERMISSIONS)


@contextmanager
def private_umask(enabled: bool = True) -> Iterator[None]:
    """Makes the files that are created in the block accessible to their owner alone, if `enabled`."""
    before = os.umask(GROUP_OTHER_PERMISSIONS)
    os.umask(GROUP_OTHER_PERMISSIONS if enabled else before)
    try:
        yield
    finally:
        os.umask(before)


def reset_mode_to_umask(path: Path) -> None:
    """Gives a file the permissions that a new file would get, after a library has created it as private."""
    os.umask(umask := os.umask(GROUP_OTHER_PERMISSIONS))
    path.chmod(0o666 & ~umask)
