"""The node-local cache: blocks by content, shared by one user's jobs."""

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
RESERVED_DISK_FRACTION = 0.02
"""Of the free space, left for whatever else the node writes."""


class InsufficientSpaceError(Exception):
    """The message gives both sizes."""


class CacheLease(VersionedModel):
    """The blocks, with their sizes, that one job uses. It counts while that job holds its lock."""

    blocks: dict[str, int]
    sensitive: list[str] = Field(default_factory=list)
    """Those that are removed when it ends."""


@dataclass
class CopyStats:
    copied_bytes: int = 0
    reused_bytes: int = 0
    num_damaged: int = 0


def resolve_cache_root(settings: StagingSettings) -> Path:
    """To be called on the node, where its variables and its temporary folder are known."""
    folder = settings.dir or os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir()
    folder = os.path.expanduser(os.path.expandvars(folder))
    if unset := re.search(r"\$\{?(\w+)", folder):
        raise ShardlineError(f"staging.dir uses ${unset[1]}, which is not set on this node.")
    return Path(folder).absolute() / f"shardline-{os.getuid()}"


def make_private_folder(root: Path) -> Path:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise ShardlineError(f"{root} is not a folder of your own. Remove it, or set another staging.dir.")
    root.chmod(0o700)
    return root


class NodeCache:
    def __init__(self, root: Path, max_bytes: float | None = None) -> None:
        make_private_folder(root)
        self.blocks_dir, self._leases_dir, self._locks_dir = folders = [
            root / name for name in ("blocks", "holds", "locks")
        ]
        for folder in folders:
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
        """Copies what is missing, and keeps it all from eviction until the block ends or the process dies.

        The copies of the `sensitive` datasets are then removed.
        """
        wanted = {block.sha256: block for block in blocks}
        hold = CacheLease(
            blocks={digest: block.bytes for digest, block in wanted.items()},
            sensitive=[block.sha256 for block in blocks if block.dataset in sensitive_datasets],
        )
        path = self._leases_dir / f"{secrets.token_hex(8)}.json"
        with ExitStack() as stack:
            if hold.sensitive:
                stack.callback(self.clear_stale_leases)
            stack.enter_context(_lock(path.with_suffix(".lock")))
            try:
                with _lock(self._locks_dir / "cache"):
                    self._evict_to_fit(hold)
                    hold.write(path)
                report = self._copy_missing_blocks(list(wanted.values()), read_block, on_block)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise self._insufficient_space_error(
                    sum(hold.blocks.values()), shutil.disk_usage(self.blocks_dir).free
                ) from error
            yield report

    def clear_stale_leases(self) -> None:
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

        report = CopyStats()
        with ThreadPoolExecutor(COPY_THREADS) as pool:
            for block, outcome in zip(blocks, pool.map(fetch, blocks), strict=True):
                report.reused_bytes += block.bytes * (outcome == "reused")
                report.copied_bytes += block.bytes * (outcome != "reused")
                report.num_damaged += outcome == "damaged"
                on_block()
        return report

    def _evict_to_fit(self, hold: CacheLease) -> None:
        """Evicts the longest unused first, and nothing at all if that would not be enough."""
        others = self._sweep_leases()
        held = others | hold.blocks
        present = {path: path.stat() for path in list_dir(self.blocks_dir) if not _is_being_copied(path, others)}
        idle = sorted((path for path in present if path.name not in held), key=lambda path: present[path].st_mtime)
        room = shutil.disk_usage(self.blocks_dir).free * (1 - RESERVED_DISK_FRACTION)
        if self._max_bytes is not None:
            room = min(room, self._max_bytes - sum(status.st_size for status in present.values()))
        missing = {digest: size for digest, size in held.items() if self.blocks_dir / digest not in present}
        shortfall = sum(missing.values()) - room
        if (lacking := shortfall - sum(present[path].st_size for path in idle)) > 0:
            needed = sum(hold.blocks.values())
            raise self._insufficient_space_error(needed, max(0, needed - lacking))
        for path in idle:
            if shortfall <= 0:
                break
            path.unlink()
            shortfall -= present[path].st_size

    def _sweep_leases(self) -> dict[str, int]:
        """Clears the others' holds, and their sensitive blocks. One that is still in use goes with its last user."""
        held, dead = dict[str, int](), []
        for path in list_dir(self._leases_dir):
            if path.suffix == ".json":
                try:
                    with _lock(path.with_suffix(".lock"), timeout=0):
                        dead.append(path)
                except Timeout:
                    held |= CacheLease.read(path).blocks
        for path in dead:
            sensitive = set(CacheLease.read(path).sensitive)
            for block in (self.blocks_dir / digest for digest in sensitive - held.keys()):
                block.unlink(missing_ok=True)
                block.with_suffix(PARTIAL_SUFFIX).unlink(missing_ok=True)
            if not sensitive & held.keys():
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
        return held

    def _insufficient_space_error(self, needed: float, free: float) -> InsufficientSpaceError:
        return InsufficientSpaceError(
            f"{self.blocks_dir.parent} has room for {format_bytes(free)}, and {format_bytes(needed)} is needed"
        )


def _write_atomically(pieces: Iterable[bytes], path: Path) -> None:
    partial = path.with_suffix(PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_being_copied(path: Path, held: dict[str, int]) -> bool:
    return path.suffix == PARTIAL_SUFFIX and path.stem in held


def _lock(path: Path, timeout: float = -1) -> FileLock:
    """`flock`, which is sound on a node's own disk and is released when its process dies."""
    return FileLock(path, timeout=timeout, mode=0o600)
