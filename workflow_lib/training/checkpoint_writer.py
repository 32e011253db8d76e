"""Writes a checkpoint in torch's distributed format, so that it appears complete or not at all.

Each rank hashes its file as it writes it, under a temporary name. Only when every rank has succeeded does rank 0 add
the provenance and rename the folder.
"""

import hashlib
import io
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.storage import WriteResult

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import fsync_path, list_dir, make_partial_path
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.training.checkpoints import translate_checkpoint_errors
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.engines.interface import StateDict
from workflow_lib.training.provenance import Provenance


class CheckpointWriter(dcp.FileSystemWriter):
    """Saves one checkpoint. Every rank must create a writer, and call `save` or `save_in_background`.

    Rank 0 passes the `provenance`, to which the files' digests are added. It calls `on_commit` once the folder exists.
    """

    def __init__(
        self, folder: Path, world: DistributedContext, provenance: Provenance | None, on_commit: Callable[[], None]
    ) -> None:
        self._partial = world.broadcast(make_partial_path(folder))
        super().__init__(self._partial)
        self.fs = self._files = _HashingFileSystem()
        self._folder, self._provenance, self._on_commit = folder, provenance, on_commit
        self._options: dict[str, Any] = {"process_group": world.checkpoint_group, "no_dist": not world.checkpoint_group}
        self._future: Future[Any] | None = None

    def save(self, state: StateDict) -> None:
        """Writes the checkpoint, and returns once it is committed."""
        with self._handle_failure():
            dcp.save(state, storage_writer=self, **self._options)

    def save_in_background(self, state: StateDict) -> None:
        """Starts to write the checkpoint in a thread. `state` must be in the host's memory, and must not change."""
        self._future = cast(Future[Any], dcp.async_save(state, storage_writer=self, **self._options))

    @property
    def is_writing(self) -> bool:
        """Returns whether `wait` would block."""
        return bool(self._future and not self._future.done())

    def wait(self) -> None:
        """Returns once a save in the background is committed. Raises if it has failed on any rank."""
        future, self._future = self._future, None
        if future:
            with self._handle_failure():
                future.result()

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Returns the state as it is, where torch would copy it again."""
        self.per_thread_copy_ahead = 0  # torch would otherwise use a GPU's stream from its thread
        return state_dict

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        """Writes this rank's file. Its digest goes to rank 0 with the results."""
        results, future = super().write_data(plan, planner).wait(), torch.futures.Future[list[WriteResult]]()
        digests = dict(self._files.digests)
        future.set_result([_HashedResult(**vars(result), digests=digests) for result in results])
        return future

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Commits the checkpoint. torch calls this method on rank 0, and only if every rank has written its file."""
        assert self._provenance
        super().finish(metadata, results)
        digests: dict[str, str] = {}
        for rank_results in filter(None, results):
            digests |= cast(_HashedResult, rank_results[0]).digests
        # The rest is the index, which has just been written, and the empty file of any rank that had no tensor.
        digests = {path.name: digests.get(path.name) or digest_file(path) for path in list_dir(self._partial)}
        self._provenance.model_copy(update={"files": digests}).write(self._partial / PROVENANCE_FILE)
        fsync_path(self._partial)
        self._partial.rename(self._folder)
        fsync_path(self._folder.parent)
        self._on_commit()

    @contextmanager
    def _handle_failure(self) -> Iterator[None]:
        """Removes a half-written folder, so that a full disk has room for the error's log."""
        try:
            with translate_checkpoint_errors(f"Saving {self._folder}"):
                yield
        except (ShardlineError, OSError):
            shutil.rmtree(self._partial, ignore_errors=True)
            raise


@dataclass(frozen=True)
class _HashedResult(WriteResult):
    digests: dict[str, str]
    """The SHA-256 of each file of the rank that wrote this tensor."""


class _HashingFileSystem(FileSystem):
    def __init__(self) -> None:
        self.digests: dict[str, str] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        """Opens a file for writing, and notes its digest when it is closed."""
        with _HashingFile(io.FileIO(path, mode)) as file:
            yield file
        self.digests[Path(path).name] = file.sha256.hexdigest()


class _HashingFile(io.BufferedWriter):
    def __init__(self, raw: io.FileIO) -> None:
        super().__init__(raw)
        self.sha256 = hashlib.sha256()

    def write(self, data: Any) -> int:
        """Writes the bytes, and adds them to the digest."""
        self.sha256.update(data)
        return super().write(data)
