"""Saves and loads one rank's part of a training's checkpoints, and keeps the provenance that goes into them.

The store is the training's folder. An attempt is one launch of its processes, and a segment is provenance's record of
the steps that one attempt trained.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
import torch
from torch import nn

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.processes import host_name
from workflow_lib.core.redaction import redact_settings
from workflow_lib.models.weight_sources import WeightSource
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.builders import get_persistent_buffers
from workflow_lib.training.checkpoint_writer import CheckpointWriter
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.distributed import DistributedContext, get_device_name, get_peak_memory, resolve_precision
from workflow_lib.training.engines.interface import Engine
from workflow_lib.training.environment import HardwareInfo, SoftwareInfo
from workflow_lib.training.optimizer import get_trainable_parameters, weight_key
from workflow_lib.training.phase_tracker import PhaseTracker
from workflow_lib.training.provenance import LOOP_VERSION, Provenance, TrainingSegment
from workflow_lib.training.store import RunStore

STATE_BYTES_PER_PARAMETER = 12
"""A weight and Adam's two moments, in fp32."""

log = logging.getLogger(__name__)


def begin_segment(
    store: RunStore, attempt: Attempt, launch: LaunchSpec, world: DistributedContext
) -> TrainingSegment | None:
    """Returns this attempt's entry for provenance on rank 0, and None on the other ranks, which must also call it.

    Rank 0 saves the code's uncommitted diffs in the store's private folder, unless a dataset is sensitive.
    """
    hosts, execution, device = world.gather(host_name()), launch.placement, world.device
    if not world.is_main_process:
        return None
    software = SoftwareInfo.collect()
    if not execution.sensitive:
        store.private.save_diffs(software.uncommitted_diffs())
    return TrainingSegment(
        attempt=attempt.number,
        first_step=launch.resume_step + 1,
        last_step=launch.resume_step,
        began=_now(),
        ended=_now(),
        parallel=redact_settings(execution.parallel.model_dump(mode="json")),
        batching=execution.batching.model_dump(mode="json"),
        device=get_device_name(device),
        precision=resolve_precision(store.spec.training.precision, device),
        threads=torch.get_num_threads(),
        hardware=HardwareInfo.collect(hosts, torch.version.cuda if device.type == "cuda" else None),
        slurm_job=execution.slurm_job,
        site=execution.site,
        software=software,
        loop_version=LOOP_VERSION,
    )


class Checkpointer:
    """Saves and loads an engine's state. Every rank must make the same calls in the same order."""

    engine: Engine
    """Holds the weights and the optimizer's state. The caller sets it before the first save or load."""

    def __init__(
        self,
        store: RunStore,
        launch: LaunchSpec,
        world: DistributedContext,
        phases: PhaseTracker,
        net: nn.Module,
        sources: Mapping[str, WeightSource],
        segment: TrainingSegment | None,
    ) -> None:
        """`net` must not be sharded yet. `sources` says where each of its parameters starts from."""
        self._store, self._world, self._phases, self._execution = store, world, phases, launch.placement
        self._net, self._names, trainable = net, list(sources), get_trainable_parameters(net)
        self.trainable_names = set(trainable)
        """The parameters that every checkpoint holds."""
        self._saved = self.trainable_names | {name for name, source in sources.items() if not source.is_pretrained}
        self._state_bytes = STATE_BYTES_PER_PARAMETER * sum(param.numel() for param in trainable.values())
        self._segment = segment
        self._earlier_segments = store.read_provenance(launch.resume_step).stretches if launch.resume_step else []
        self._writer: CheckpointWriter | None = None

    def save(
        self,
        folder: Path,
        step: int,
        *,
        resumable: bool = True,
        final: bool = False,
        in_background: bool = False,
        on_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Saves the weights, and if `resumable`, the optimizer's state. Rank 0 calls `on_commit` once that is done.

        Frozen weights that the base model's files hold are left out. `final` records in the provenance that training
        is complete at this step. With `in_background`, the method returns as soon as it has a copy of the state, and
        `check_save` must have waited for that save before the next one starts.
        """
        self._phases.enter("save")
        in_background = in_background and self._has_room_for_copy()
        state = self.engine.state_dict(self._saved, resumable, copy=in_background) | {"step": torch.tensor(step)}
        state |= {key: buffer.to("cpu", copy=True) for key, buffer in get_persistent_buffers(self._net).items()}
        provenance = self._build_provenance(step, resumable, final)
        self._writer = writer = CheckpointWriter(folder, self._world, provenance, on_commit)
        (writer.save_in_background if in_background else writer.save)(state)

    def check_save(self, *, wait: bool) -> None:
        """Raises if a save in the background has failed. With `wait`, it first waits for that save to end."""
        if (writer := self._writer) and (wait or not writer.is_writing):
            if wait:
                self._phases.enter("save")
            self._writer = None
            writer.wait()

    @contextmanager
    def finishing_saves(self) -> Iterator[None]:
        """Lets a save in the background finish if the block raises, since that checkpoint is from before the error."""
        try:
            yield
        except Exception:
            if self._writer:
                with suppress(ShardlineError, OSError, RuntimeError):  # the first error is the one to report
                    self._writer.wait()
            raise

    def load(self, folder: Path) -> None:
        """Restores the weights and the optimizer's state from a resumable checkpoint."""
        self._phases.enter("load")
        reader = CheckpointReader(folder)
        keys = reader.get_sources()
        self.engine.load_state(
            reader, self.trainable_names | {name for name in self._names if weight_key(name) in keys}
        )
        reader(get_persistent_buffers(self._net))

    def _has_room_for_copy(self) -> bool:
        """Returns whether the node's memory holds a copy of the state. For GPUs, `check_model` has allowed for it."""
        world, ranks = self._world, self._execution.parallel.ranks_per_node
        free: float = psutil.virtual_memory().available
        if self._execution.memory_bytes:
            free = min(free, self._execution.memory_bytes - ranks * get_peak_memory(world.device))
        if world.device.type == "cuda" or free > 2 * ranks * self._state_bytes / world.world_size:
            return True
        if world.is_main_process:
            log.info("Training waits for this save, since the free memory is too small for a copy of the state.")
        return False

    def _build_provenance(self, step: int, resumable: bool, final: bool) -> Provenance | None:
        if not self._segment:
            return None
        segments = [*self._earlier_segments, self._segment.model_copy(update={"last_step": step, "ended": _now()})]
        return self._store.build_provenance(step, segments, resumable, final, digests={})


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
