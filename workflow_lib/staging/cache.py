"""Keeps staged blocks on a node's own disk, named by their digest, so that one user's jobs share the copies.

A block is a range of training samples, and to stage it is to copy it here from the shared filesystem.
"""

import errno
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import Field

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import PARTIAL_SUFFIX, list_dir
from workflow_lib.core.formatting import format_bytes
from workflow_lib.core.settings import VersionedModel
from workflow_lib.staging.blocks import Block
from workflow_lib.staging.settings import StagingSettings

COPY_THREADS = 8
"""How many blocks are copied or verified at once."""
RESERVED_DISK_FRACTION = 0.02
"""This fraction of the free space is left for whatever else the node writes."""


class InsufficientSpaceError(Exception):
    """Raised if a job's blocks do not fit in the cache. The message gives the free and the needed size."""


class CacheLease(VersionedModel):
    """Protects one job's blocks from eviction, for as long as that job holds the lease's file lock."""

    blocks: dict[str, int]
    """Maps each block's digest to its size in bytes."""
    sensitive: list[str] = Field(default_factory=list)
    """The digests of the blocks that are deleted when the lease ends."""


@dataclass
class CopyStats:
    """Counts the bytes that a lease copied and reused, and the cached blocks that were damaged and copied again."""

    copied_bytes: int = 0
    reused_bytes: int = 0
    num_damaged: int = 0


def resolve_cache_root(settings: StagingSettings) -> Path:
    """Returns this user's cache folder. Call it on the node, since the path depends on the node's environment."""
    folder = settings.dir or os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir()
    folder = os.path.expanduser(os.path.expandvars(folder))
    if unset := re.search(r"\$\{?(\w+)", folder):
        raise ShardlineError(f"staging.dir uses ${unset[1]}, which is not set on this node.")
    return Path(folder).absolute() / f"shardline-{os.getuid()}"


def make_private_folder(root: Path) -> Path:
    """Creates a folder that only this user can open. Raises if the path is a symlink or belongs to another user."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise ShardlineError(f"{root} is not a folder of your own. Remove it, or set another staging.dir.")
    root.chmod(0o700)
    return root


class NodeCache:
    """Stores blocks in `blocks_dir`, and evicts the least recently used ones to stay within the disk or `max_bytes`."""

    def __init__(self, root: Path, max_bytes: float | None = None) -> None:
        make_private_folder(root)
        self.blocks_dir, self._leases_dir, self._locks_dir = root / "blocks", root / "holds", root / "locks"
        for folder in (self.blocks_dir, self._leases_dir, self._locks_dir):
            folder.mkdir(exist_ok=True)
        self._max_bytes = max_bytes

    @contextmanager
    def lease(
        self,
        blocks: Sequence[Block],
        read_block: Callable[[Block], Iterable[bytes]],
        on_block: Callable[[], None] = lambda: None,
        sensitive_datasets: Collection[int] = (),
    ) -> Iterator[CopyStats]:
        """Copies the missing `blocks`, and protects all of them until the context ends or the process dies.

        The copies whose `Block.dataset` is in `sensitive_datasets` are then deleted. `read_block` yields a block's
        bytes, and `on_block` is called after each block. Raises `InsufficientSpaceError` if the blocks do not fit.
        """
        wanted = {block.sha256: block for block in blocks}
        lease = CacheLease(
            blocks={digest: block.bytes for digest, block in wanted.items()},
            sensitive=[block.sha256 for block in blocks if block.dataset in sensitive_datasets],
        )
        path = self._leases_dir / f"{secrets.token_hex(8)}.json"
        with ExitStack() as stack:
            if lease.sensitive:
                stack.callback(self.clear_stale_leases)
            stack.enter_context(_lock(path.with_suffix(".lock")))
            try:
                with _lock(self._locks_dir / "cache"):
                    self._evict_to_fit(lease)
                    lease.write(path)
                stats = self._copy_missing_blocks(list(wanted.values()), read_block, on_block)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                free = shutil.disk_usage(self.blocks_dir).free
                raise self._insufficient_space_error(sum(lease.blocks.values()), free) from error
            yield stats

    def clear_stale_leases(self) -> None:
        """Deletes the leases of jobs that have ended, and those of their sensitive blocks that no live job uses."""
        with _lock(self._locks_dir / "cache"):
            self._sweep_leases()

    def _copy_missing_blocks(
        self, blocks: list[Block], read: Callable[[Block], Iterable[bytes]], on_block: Callable[[], None]
    ) -> CopyStats:
        def fetch(block: Block) -> str:
            path = self.blocks_dir / block.sha256
            with _lock(self._locks_dir / block.sha256[:2]):
                present = path.exists()
                if present and digest_file(path) == block.sha256:
                    path.touch()
                    return "reused"
                _write_atomically(read(block), path)
                return "damaged" if present else "copied"

        stats = CopyStats()
        with ThreadPoolExecutor(COPY_THREADS) as pool:
            for block, outcome in zip(blocks, pool.map(fetch, blocks), strict=True):
                stats.reused_bytes += block.bytes if outcome == "reused" else 0
                stats.copied_bytes += 0 if outcome == "reused" else block.bytes
                stats.num_damaged += outcome == "damaged"
                on_block()
        return stats

    def _evict_to_fit(self, lease: CacheLease) -> None:
        """Evicts unleased blocks, the least recently used first. If that cannot be enough, raises and evicts none."""
        others = self._sweep_leases()
        leased = others | lease.blocks
        present = {path: path.stat() for path in list_dir(self.blocks_dir) if not _is_being_copied(path, others)}
        idle = sorted((path for path in present if path.name not in leased), key=lambda path: present[path].st_mtime)
        free = shutil.disk_usage(self.blocks_dir).free * (1 - RESERVED_DISK_FRACTION)
        if self._max_bytes is not None:
            free = min(free, self._max_bytes - sum(status.st_size for status in present.values()))
        missing = {digest: size for digest, size in leased.items() if self.blocks_dir / digest not in present}
        shortfall = sum(missing.values()) - free
        if (lacking := shortfall - sum(present[path].st_size for path in idle)) > 0:
            needed = sum(lease.blocks.values())
            raise self._insufficient_space_error(needed, max(0, needed - lacking))
        for path in idle:
            if shortfall <= 0:
                break
            path.unlink()
            shortfall -= present[path].st_size

    def _sweep_leases(self) -> dict[str, int]:
        """Deletes stale leases and their sensitive blocks, and returns the blocks of the live leases.

        A stale lease stays while a live job uses one of its sensitive blocks, so that a later sweep deletes the block.
        """
        leased, stale = dict[str, int](), []
        for path in list_dir(self._leases_dir):
            if path.suffix == ".json":
                try:
                    with _lock(path.with_suffix(".lock"), timeout=0):
                        stale.append(path)
                except Timeout:
                    leased |= CacheLease.read(path).blocks
        for path in stale:
            sensitive = set(CacheLease.read(path).sensitive)
            for block in (self.blocks_dir / digest for digest in sensitive - leased.keys()):
                block.unlink(missing_ok=True)
                block.with_suffix(PARTIAL_SUFFIX).unlink(missing_ok=True)
            if not sensitive & leased.keys():
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
        return leased

    def _insufficient_space_error(self, needed: float, free: float) -> InsufficientSpaceError:
        root = self.blocks_dir.parent
        return InsufficientSpaceError(f"{root} has room for {format_bytes(free)}, and {format_bytes(needed)} is needed")


def _write_atomically(chunks: Iterable[bytes], path: Path) -> None:
    """Writes through a fixed `.partial` name, by which eviction recognises a copy that is in progress."""
    partial = path.with_suffix(PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_being_copied(path: Path, leased: dict[str, int]) -> bool:
    return path.suffix == PARTIAL_SUFFIX and path.stem in leased


def _lock(path: Path, timeout: float = -1) -> FileLock:
    """Returns an `flock` lock, which is reliable on a node's own disk and is released when its process dies."""
    return FileLock(path, timeout=timeout, mode=0o600)
