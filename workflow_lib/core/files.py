"""Files and folders that appear whole or not at all."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
GROUP_OTHER_PERMISSIONS = stat.S_IRWXG | stat.S_IRWXO


def make_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Renaming, unlike rewriting, also leaves the store's hard links to the old file alone."""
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
    with atomic_file(path) as file:
        file.write(text.encode())


@contextmanager
def atomic_folder(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Without `replace`, a folder that another process finished first is kept."""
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
    """Renames first, so that a kill cannot leave half a folder under its real name."""
    if path.exists():
        shutil.rmtree(path.rename(make_partial_path(path)))


def remove_partials(folder: Path, prefix: str = "") -> None:
    """Clears what killed writers left. The caller must be the only writer of those names."""
    for path in list_dir(folder):
        if path.name.startswith(f".{prefix}") and path.name.endswith(PARTIAL_SUFFIX):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def list_dir(folder: Path, name_filter: Callable[[str], bool] = bool) -> list[Path]:
    """Sorted, and empty for a missing folder. Uses scandir, since glob hangs on DAOS mounts."""
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in entries if name_filter(entry.name))
    except FileNotFoundError:
        return []


def iter_visible_files(folder: Path) -> Iterator[Path]:
    """Every file below a folder, without the hidden ones that editors and file managers leave. It holds only names."""
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if not entry.name.startswith("."))
    except FileNotFoundError:
        return
    for path in map(folder.joinpath, names):
        yield from iter_visible_files(path) if path.is_dir() else [path]


def list_visible_files(folder: Path) -> list[Path]:
    return list(iter_visible_files(folder))


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_file(target) as copy:
        shutil.copyfileobj(original, copy)


def hardlink_or_copy(source: Path, target: Path) -> None:
    """A hard link, or a copy where the filesystem refuses one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        copy_file(source, target)


def symlink_file(source: Path, target: Path) -> None:
    """For a file too large to copy, which may be another user's or on another filesystem."""
    target.parent.mkdir(parents=True, exist_ok=True)
    (fresh := make_partial_path(target)).symlink_to(source.resolve())
    fresh.replace(target)


def fsync_path(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private(path: Path) -> None:
    """Takes all access to a file, or to a folder and its content, from all but the owner. Makes a missing folder."""
    if not path.exists():
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.stat().st_mode & GROUP_OTHER_PERMISSIONS:
        return
    below = [Path(folder, name) for folder, folders, files in os.walk(path) for name in (*folders, *files)]
    for each in [*below, path]:  # the folder last, so that an interrupted call is made again
        with suppress(FileNotFoundError):  # another job may be writing there
            if not each.is_symlink():
                each.chmod(stat.S_IMODE(each.stat().st_mode) & ~GROUP_OTHER_PERMISSIONS)


@contextmanager
def private_umask(enabled: bool = True) -> Iterator[None]:
    """Files that are created in the block can be read by their owner alone."""
    before = os.umask(GROUP_OTHER_PERMISSIONS)
    os.umask(GROUP_OTHER_PERMISSIONS if enabled else before)
    try:
        yield
    finally:
        os.umask(before)


def reset_mode_to_umask(path: Path) -> None:
    """Gives a file the mode of a new one, where a library has left it private."""
    os.umask(umask := os.umask(GROUP_OTHER_PERMISSIONS))
    path.chmod(0o666 & ~umask)
