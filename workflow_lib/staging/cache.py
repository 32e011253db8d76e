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
from workflow_lib.core.files import PARTIAL, children
from workflow_lib.core.settings import Stored
from workflow_lib.core.units import human_bytes
from workflow_lib.staging.blocks import Block
from workflow_lib.staging.settings import StagingSettings

COPY_THREADS = 8
SPARE_SHARE = 0.02
"""Of the free space, left for whatever else the node writes."""


class NoRoom(Exception):
    """The message gives both sizes."""


class Hold(Stored):
    """The blocks, with their sizes, that one job uses. It counts while that job holds its lock."""

    blocks: dict[str, int]
    sensitive: list[str] = Field(default_factory=list)
    """Those that are removed when it ends."""


@dataclass
class CopyReport:
    copied: int = 0
    reused: int = 0
    damaged: int = 0


def cache_root(settings: StagingSettings) -> Path:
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
        self.blocks, self._holds, self._locks = folders = [root / name for name in ("blocks", "holds", "locks")]
        for folder in folders:
            folder.mkdir(exist_ok=True)
        self._max_bytes = max_bytes

    @contextmanager
    def hold(
        self,
        blocks: Sequence[Block],
        read: Callable[[Block], Iterable[bytes]],
        on_block: Callable[[], None] = lambda: None,
        sensitive: Collection[int] = (),
    ) -> Iterator[CopyReport]:
        """Copies what is missing, and keeps it all from eviction until the block ends or the process dies.

        The copies of the `sensitive` datasets are then removed.
        """
        wanted = {block.sha256: block for block in blocks}
        hold = Hold(
            blocks={digest: block.bytes for digest, block in wanted.items()},
            sensitive=[block.sha256 for block in blocks if block.dataset in sensitive],
        )
        path = self._holds / f"{secrets.token_hex(8)}.json"
        with ExitStack() as stack:
            if hold.sensitive:
                stack.callback(self.clear_dead_holds)
            stack.enter_context(_lock(path.with_suffix(".lock")))
            try:
                with _lock(self._locks / "cache"):
                    self._make_room(hold)
                    hold.write(path)
                report = self._fill(list(wanted.values()), read, on_block)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise self._no_room(sum(hold.blocks.values()), shutil.disk_usage(self.blocks).free) from error
            yield report

    def clear_dead_holds(self) -> None:
        with _lock(self._locks / "cache"):
            self._held_by_live_jobs()

    def _fill(
        self, blocks: list[Block], read: Callable[[Block], Iterable[bytes]], on_block: Callable[[], None]
    ) -> CopyReport:
        def fetch(block: Block) -> str:
            path = self.blocks / block.sha256
            with _lock(self._locks / block.sha256[:2]):
                present = path.exists()
                if present and digest_file(path) == block.sha256:
                    path.touch()
                    return "reused"
                _copy(read(block), path)
                return "damaged" if present else "copied"

        report = CopyReport()
        with ThreadPoolExecutor(COPY_THREADS) as pool:
            for block, outcome in zip(blocks, pool.map(fetch, blocks), strict=True):
                report.reused += block.bytes * (outcome == "reused")
                report.copied += block.bytes * (outcome != "reused")
                report.damaged += outcome == "damaged"
                on_block()
        return report

    def _make_room(self, hold: Hold) -> None:
        """Evicts the longest unused first, and nothing at all if that would not be enough."""
        others = self._held_by_live_jobs()
        held = others | hold.blocks
        present = {path: path.stat() for path in children(self.blocks) if not _is_being_copied(path, others)}
        idle = sorted((path for path in present if path.name not in held), key=lambda path: present[path].st_mtime)
        room = shutil.disk_usage(self.blocks).free * (1 - SPARE_SHARE)
        if self._max_bytes is not None:
            room = min(room, self._max_bytes - sum(status.st_size for status in present.values()))
        missing = {digest: size for digest, size in held.items() if self.blocks / digest not in present}
        shortfall = sum(missing.values()) - room
        if (lacking := shortfall - sum(present[path].st_size for path in idle)) > 0:
            needed = sum(hold.blocks.values())
            raise self._no_room(needed, max(0, needed - lacking))
        for path in idle:
            if shortfall <= 0:
                break
            path.unlink()
            shortfall -= present[path].st_size

    def _held_by_live_jobs(self) -> dict[str, int]:
        """Clears the others' holds, and their sensitive blocks. One that is still in use goes with its last user."""
        held, dead = dict[str, int](), []
        for path in children(self._holds):
            if path.suffix == ".json":
                try:
                    with _lock(path.with_suffix(".lock"), timeout=0):
                        dead.append(path)
                except Timeout:
                    held |= Hold.read(path).blocks
        for path in dead:
            sensitive = set(Hold.read(path).sensitive)
            for block in (self.blocks / digest for digest in sensitive - held.keys()):
                block.unlink(missing_ok=True)
                block.with_suffix(PARTIAL).unlink(missing_ok=True)
            if not sensitive & held.keys():
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
        return held

    def _no_room(self, needed: float, free: float) -> NoRoom:
        return NoRoom(f"{self.blocks.parent} has room for {human_bytes(free)}, and {human_bytes(needed)} is needed")


def _copy(pieces: Iterable[bytes], path: Path) -> None:
    partial = path.with_suffix(PARTIAL)
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_being_copied(path: Path, held: dict[str, int]) -> bool:
    return path.suffix == PARTIAL and path.stem in held


def _lock(path: Path, timeout: float = -1) -> FileLock:
    """`flock`, which is sound on a node's own disk and is released when its process dies."""
    return FileLock(path, timeout=timeout, mode=0o600)
