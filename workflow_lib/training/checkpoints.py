"""The one checkpoint format: torch distributed checkpoint, by parameter name, whole or absent."""

import pickle
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import fsync_path, list_dir, make_partial_path
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.engines.interface import StateDict
from workflow_lib.training.provenance import Provenance


def write_checkpoint(
    folder: Path, state: StateDict, world: DistributedContext, build_provenance: Callable[[dict[str, str]], Provenance]
) -> None:
    """Every rank writes and hashes its own files. The leader publishes them with one rename."""
    draft = world.broadcast(make_partial_path(folder))
    try:
        with _translate_checkpoint_errors(f"Saving {folder}"):
            dcp.save(state, checkpoint_id=draft, process_group=world.gloo_group, no_dist=world.gloo_group is None)
        mine = [path for path in list_dir(draft) if _writer_rank(path) == world.rank]
        digests = world.gather({path.name: digest_file(path) for path in mine})
        if world.is_main_process:
            build_provenance({name: digest for part in digests for name, digest in part.items()}).write(
                draft / PROVENANCE_FILE
            )
            fsync_path(draft)
            draft.rename(folder)
            fsync_path(folder.parent)
    except (ShardlineError, OSError):
        shutil.rmtree(draft, ignore_errors=True)  # on a full disk, leave room to say so
        raise
    world.barrier()


def write_tensors(folder: Path, tensors: StateDict) -> None:
    """By one rank alone, for the others to read their parts of."""
    try:
        with _translate_checkpoint_errors(f"Writing {folder}"):
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), no_dist=True)
    except (ShardlineError, OSError):
        shutil.rmtree(folder, ignore_errors=True)
        raise


class CheckpointReader(dcp.FileSystemReader):
    """Fills the tensors that it is called with. Each rank reads for itself, so ranks may ask for different ones."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._metadata: dcp.Metadata | None = None

    def read_metadata(self, *arguments: Any, **keywords: Any) -> dcp.Metadata:
        """Reads it once, since DeepSpeed's state is read a parameter at a time."""
        if self._metadata is None:
            with (path := Path(self.path, ".metadata")).open("rb") as file:
                try:
                    self._metadata = _MetadataUnpickler(file).load()
                except (pickle.UnpicklingError, EOFError) as error:
                    raise ShardlineError(f"{path} is not opened: {error}. Name another checkpoint.") from None
        return self._metadata

    def __call__(self, tensors: StateDict) -> None:
        if tensors:
            self.read_metadata()  # torch would pass over a refusal, and look for another index
            with _translate_checkpoint_errors(f"Loading {self.path}"):
                dcp.load(tensors, storage_reader=self, no_dist=True)


class _MetadataUnpickler(pickle.Unpickler):
    """torch keeps a checkpoint's index as a pickle. This builds only the plain records that such an index holds.

    `BytesStorageMetadata` is not among them, since torch would unpickle the entry that it describes.
    """

    ALLOWED: ClassVar[dict[str, tuple[str, ...]]] = {
        "torch": ("Size",),
        "torch.serialization": ("_get_layout",),
        "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
        "torch.distributed.checkpoint.metadata": (
            *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
            *("TensorProperties", "_MEM_FORMAT_ENCODING"),
        ),
        "pathlib": ("PosixPath",),
        "pathlib._local": ("PosixPath",),
    }

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in self.ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it would run {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


def _writer_rank(path: Path) -> int:
    """From a data file's name, `__<rank>_<n>.distcp`. The leader writes the rest."""
    return int(path.name.split("_")[2]) if path.suffix == ".distcp" else 0


@contextmanager
def _translate_checkpoint_errors(action: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        # torch.save reports a failed write as a position mismatch, with the system's error behind it.
        full = isinstance(cause, OSError) or "unexpected pos" in str(cause) or "write failed" in str(cause)
        advice = " If the disk or quota is full, free space and rerun; earlier checkpoints are whole." if full else ""
        raise ShardlineError(f"{action} failed: {cause}.{advice}") from None
