"""One rank's model, data and checkpoints, put together from the store."""

import logging
from functools import partial
from pathlib import Path

import torch

from workflow_lib.batching.generator import BatchGenerator, Step
from workflow_lib.batching.placement import Topology
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.digests import derive_seed, digest_folder
from workflow_lib.core.files import atomic_folder, copy_file
from workflow_lib.core.units import plural
from workflow_lib.models.dropout import use_fast_dropout
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.packing import check_packing, enable_packing
from workflow_lib.models.rows import Rows
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.attempts import Attempt, Orders
from workflow_lib.training.checkpoints import read_checkpoint, write_checkpoint
from workflow_lib.training.engines.interface import Engine, Setup, Update
from workflow_lib.training.optimizer import weight_key
from workflow_lib.training.provenance import PROVENANCE, Provenance, Software, Stretch
from workflow_lib.training.pulse import Phase, Pulse
from workflow_lib.training.store import Store
from workflow_lib.training.world import World, choose_precision, device_name

log = logging.getLogger(__name__)


def build_model(store: Store, packed: bool) -> TaskModel:
    """The run's starting point: the same weights on every call and every rank."""
    spec = store.spec
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(spec.training.seed, "head"))
        model = spec.task.learner(spec.head).build_model(Pretrained(store.weights, spec.overrides))
    use_fast_dropout(model)
    if packed:
        enable_packing(model.net)
    return model.train()


def verify_packing(store: Store, device: torch.device | str) -> None:
    net = build_model(store, packed=False).to(device).net
    check_packing(net, store.spec.weights.name, store.spec.longest, store.spec.tokenizer.pad_id)


def open_batches(
    store: Store, settings: BatchingSettings, rank: int, topology: Topology, staged: Path | None = None
) -> BatchGenerator:
    spec = store.spec
    collate = partial(spec.task.learner(spec.head).collate, rows=Rows(settings.packed, spec.tokenizer.pad_id))
    read = store.sample_reader(staged)
    return BatchGenerator(store.plan, read, collate, settings, rank=rank, topology=topology, identity=store.identity)


class Trainer:
    engine: Engine
    """Set by `start`."""

    def __init__(self, attempt: Attempt, orders: Orders, world: World, pulse: Pulse, staged: Path | None) -> None:
        self.store = store = Store(orders.store)
        self.world = world
        self.pulse = pulse
        self._placement = placement = orders.placement
        self._precision = choose_precision(store.spec.training.precision, world.device)
        self._data_rank = placement.parallel.data_rank(world.rank)
        self.batches = open_batches(store, placement.batching, self._data_rank, placement.topology, staged)

        resumed = store.checkpoint(orders.resume_step) / PROVENANCE
        self._earlier = Provenance.read(resumed).stretches if orders.resume_step else []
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
        placement, spec, packed = self._placement, self.store.spec, self._placement.batching.packed
        if self.world.leads:
            ranks = plural(self.world.size, "rank")
            facts = (placement.parallel.engine, ranks, self._stretch.device, self._precision)
            log.info("Training with %s on %s (%s, %s), %s.", *facts, placement.batching.strategy)
            if packed:
                verify_packing(self.store, self.world.device)
        setup = Setup(partial(build_model, self.store, packed), spec.training, self._precision, self.world)
        self.engine = placement.parallel.start(setup)

    def train_step(self, step: Step, rate: float) -> Update:
        device, seed = self.world.device, self.store.spec.training.seed

        def enter(phase: Phase, micro_batch: int) -> None:
            if phase == "forward":
                torch.manual_seed(derive_seed(seed, "dropout", step.number, self._data_rank, micro_batch))
            elif phase == "backward" and device.type == "cuda" and self.world.size > 1:
                torch.cuda.current_stream().synchronize()  # so that the forward time can show a straggler
            self.pulse.enter(phase, step.number)

        return self.engine.train_step(step.to(device), rate, enter)

    def save(self, folder: Path, step: int) -> None:
        self.pulse.enter("save")
        state = self.engine.state() | {"step": torch.tensor(step)}
        write_checkpoint(folder, state, self.world, partial(self._provenance, step))

    def load(self, folder: Path) -> None:
        self.pulse.enter("load")
        self.engine.restore(partial(read_checkpoint, folder))

    def export(self, step: int) -> None:
        """Through the checkpoint, so that every engine exports alike. The folder marks the run as finished."""
        self.pulse.enter("save")
        if not self.world.leads:
            return
        store, net = self.store, build_model(self.store, packed=False).net
        if step:
            weights = {weight_key(name): weight.detach() for name, weight in net.named_parameters()}
            read_checkpoint(store.checkpoint(step), weights)
        with atomic_folder(store.model, replace=False) as folder:
            net.save_pretrained(folder)
            for name in store.spec.tokenizer.files:
                copy_file(store.tokenizer / name, folder / name)
            self._provenance(step, digest_folder(folder)).write(folder / PROVENANCE)

    def _provenance(self, step: int, files: dict[str, str]) -> Provenance:
        stretches = [*self._earlier, self._stretch.model_copy(update={"last_step": step})]
        trained = [stretch for stretch in stretches if stretch.first_step <= stretch.last_step]
        return Provenance.of(self.store.spec, step, int(self.store.plan.step_bounds[step]), trained, files)
