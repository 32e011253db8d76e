"""Reads the checkpoint format that all engines share: torch's distributed checkpoint, by parameter name."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, EnumType
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.weight_sources import Rows, WeightSource
from workflow_lib.training.engines.interface import StateDict

# It would be given for each save and load of a single process, and in a thread, where it cannot be caught.
warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")

_METADATA_GLOBALS: dict[str, tuple[str, ...]] = {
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
"""What a `.metadata` pickle may name. `BytesStorageMetadata` is left out, since torch would unpickle its entry."""


class CheckpointReader(dcp.FileSystemReader):
    """Reads a checkpoint without running code from it. Calling the reader fills the given tensors in place.

    It makes no collective call, so ranks may ask for different tensors.
    """

    _metadata: dcp.Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        """Returns the checkpoint's index. It is cached, since DeepSpeed's state is read one parameter at a time."""
        if self._metadata is None:
            path = Path(self.path, ".metadata")
            try:
                with path.open("rb") as file:
                    self._metadata = _MetadataUnpickler(file).load()
            except (pickle.UnpicklingError, EOFError) as error:
                raise ShardlineError(f"{path} is not opened: {error}. Name another checkpoint.") from None
        return self._metadata

    def get_sources(self) -> dict[str, WeightSource]:
        """Returns the source of each tensor in the checkpoint, by its key."""

        def read(key: str, entry: Any, rows: Rows) -> torch.Tensor:
            self(tensors := {key: torch.empty(entry.size, dtype=entry.properties.dtype)})
            return tensors[key][rows]

        entries: dict[str, Any] = self.read_metadata().state_dict_metadata
        return {
            key: WeightSource(entry.size, entry.properties.dtype, partial(read, key, entry), is_pretrained=False)
            for key, entry in entries.items()
        }

    def __call__(self, tensors: StateDict) -> None:
        if tensors:
            self.read_metadata()  # torch would swallow a refusal, and look for another index
            with translate_checkpoint_errors(f"Loading {self.path}"):
                dcp.load(tensors, storage_reader=self, no_dist=True)


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles a checkpoint's index, and refuses every global but dtypes and `_METADATA_GLOBALS`."""

    def find_class(self, module: str, name: str) -> Any:
        """Returns the named global if it is allowed, and otherwise raises `UnpicklingError` without importing it."""
        if (module, name) == ("builtins", "getattr"):  # how Python 3.11.2 (Debian 12) pickles an enum's member
            return _get_enum_member
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it would run {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


def _get_enum_member(owner: object, name: str) -> Enum:
    """Stands in for `getattr` in a pickle, and returns nothing but the members of enums."""
    if not isinstance(owner, EnumType) or name not in owner.__members__:
        raise pickle.UnpicklingError(f"it would read the attribute {name}, which no checkpoint needs")
    member: Enum = owner[name]
    return member


@contextmanager
def translate_checkpoint_errors(action: str) -> Iterator[None]:
    """Turns torch's CheckpointException into a ShardlineError that names the action and the first cause."""
    try:
        yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        # torch.save reports a failed write as a position mismatch, with the system's error behind it.
        full = isinstance(cause, OSError) or "unexpected pos" in str(cause) or "write failed" in str(cause)
        advice = " If the disk or quota is full, free space and rerun; earlier checkpoints are intact." if full else ""
        raise ShardlineError(f"{action} failed: {cause}.{advice}") from None
