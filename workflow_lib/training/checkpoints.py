"""The one checkpoint format: torch distributed checkpoint, by parameter name, whole or absent."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import children, partial_name, sync
from workflow_lib.training.engines.interface import Tensors
from workflow_lib.training.provenance import PROVENANCE, Provenance
from workflow_lib.training.world import World


def write_checkpoint(
    folder: Path, state: Tensors, world: World, describe: Callable[[dict[str, str]], Provenance]
) -> None:
    """Every rank writes and hashes its own files. The leader publishes them with one rename."""
    draft = world.broadcast(partial_name(folder))
    try:
        with _explained(f"Saving {folder}"):
            dcp.save(state, checkpoint_id=draft, process_group=world.messages, no_dist=world.messages is None)
        mine = [path for path in children(draft) if _writer(path) == world.rank]
        digests = world.gather({path.name: digest_file(path) for path in mine})
        if world.leads:
            describe({name: digest for part in digests for name, digest in part.items()}).write(draft / PROVENANCE)
            sync(draft)
            draft.rename(folder)
            sync(folder.parent)
    except (ShardlineError, OSError):
        shutil.rmtree(draft, ignore_errors=True)  # on a full disk, leave room to say so
        raise
    world.barrier()


def read_checkpoint(folder: Path, state: Tensors) -> None:
    """Fills the given tensors. Each rank reads for itself, so ranks may ask for different ones."""
    with _explained(f"Loading {folder}"):
        dcp.load(state, checkpoint_id=folder, no_dist=True)


def _writer(path: Path) -> int:
    """From a data file's name, `__<rank>_<n>.distcp`. The leader writes the rest."""
    return int(path.name.split("_")[2]) if path.suffix == ".distcp" else 0


@contextmanager
def _explained(action: str) -> Iterator[None]:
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
