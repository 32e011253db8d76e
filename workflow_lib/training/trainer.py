"""One rank's model, data and checkpoints, put together from the store."""

import gc
import logging
from functools import partial
from pathlib import Path

import torch

from workflow_lib.batching.generator import Step
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.files import remove_folder
from workflow_lib.core.units import plural
from workflow_lib.training.assembly import (
    build_model,
    hollow_model,
    model_tensors,
    open_batches,
    stored_buffers,
    verify_packing,
)
from workflow_lib.training.attempts import Attempt, Orders
from workflow_lib.training.checkpoints import CheckpointReader, write_checkpoint, write_tensors
from workflow_lib.training.engines.interface import Engine, Setup, Update
from workflow_lib.training.provenance import PROVENANCE, Provenance, Software, Stretch
from workflow_lib.training.pulse import Phase, Pulse
from workflow_lib.training.store import Store
from workflow_lib.training.world import World, choose_precision, device_name

log = logging.getLogger(__name__)


class Trainer:
    engine: Engine
    """Set by `start`."""

    def __init__(self, attempt: Attempt, orders: Orders, world: World, pulse: Pulse, staged: Path | None) -> None:
        self.store = store = Store(orders.store)
        self.world = world
        self.pulse = pulse
        self.placement = placement = orders.placement
        self.data_rank = placement.parallel.data_rank(world.rank)
        self.speaks = placement.parallel.speaks_for_share(world.rank)
        self.batches = open_batches(store, placement.batching, self.data_rank, placement.topology, staged)
        self.batches.seek(orders.resume_step)
        self._scratch = store.root / f".start-{attempt.number}{'-trial' * orders.trial}.partial"
        self._precision = choose_precision(store.spec.training.precision, world.device)
        self._resumed = store.checkpoint(orders.resume_step) if orders.resume_step else None
        self._earlier = Provenance.read(self._resumed / PROVENANCE).stretches if self._resumed else []
        self._stretch = Stretch(
            attempt=attempt.number,
            first_step=orders.resume_step + 1,
            last_step=orders.resume_step,
            parallel=placement.parallel.model_dump(mode="json"),
            device=device_name(world.device),
            precision=self._precision,
            threads=torch.get_num_threads(),
            slurm_job=placement.slurm_job,
            software=Software.current(),
        )

    def start(self) -> None:
        """Ranks build the model without weights, and read only their part of it from a checkpoint."""
        placement, store, world = self.placement, self.store, self.world
        model = hollow_model(store, placement.parallel, placement.batching.packed)
        if world.leads:
            self._check_and_unpack_base()
        world.barrier()
        self.engine = placement.parallel.start(Setup(model, store.spec.training, self._precision, world))
        self._net = model.net
        self.load(self._resumed or self._scratch, with_optimizer=self._resumed is not None)
        world.barrier()
        if world.leads:
            remove_folder(self._scratch)

    def train_step(self, step: Step, rate: float) -> Update:
        device, seed = self.world.device, self.store.spec.training.seed
        # Ranks that split a layer must drop the same activations.
        drawer = self.world.rank // self.placement.parallel.tensor_parallel_size

        def enter(phase: Phase, micro_batch: int) -> None:
            if phase == "forward":
                torch.manual_seed(derive_seed(seed, "dropout", step.number, drawer, micro_batch))
            elif phase == "backward" and device.type == "cuda" and self.world.size > 1:
                torch.cuda.current_stream().synchronize()  # so that the forward time can show a straggler
            self.pulse.enter(phase, step.number)

        return self.engine.train_step(step.to(device), rate, enter)

    def save(self, folder: Path, step: int, *, resumable: bool = True, final: bool = False) -> None:
        self.pulse.enter("save")
        state = self.engine.state(resumable) | stored_buffers(self._net) | {"step": torch.tensor(step)}
        stretches = [*self._earlier, self._stretch.model_copy(update={"last_step": step})]
        write_checkpoint(folder, state, self.world, partial(self.store.provenance, step, stretches, resumable, final))

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        self.pulse.enter("load")
        read = CheckpointReader(folder)
        self.engine.restore(read, with_optimizer)
        read(stored_buffers(self._net))

    def _check_and_unpack_base(self) -> None:
        """The one place where a whole model is held, by one rank and only until training starts."""
        parallel, batching = self.placement.parallel, self.placement.batching
        facts = (parallel.engine, plural(self.world.size, "rank"), self._stretch.device, self._precision)
        log.info("Training with %s on %s (%s, %s), %s.", *facts, batching.strategy)
        if batching.packed:
            verify_packing(self.store, self.world.device)
        if not self._resumed:
            write_tensors(self._scratch, model_tensors(build_model(self.store, packed=False).net))
        gc.collect()
