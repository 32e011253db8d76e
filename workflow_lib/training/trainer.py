"""One rank's model, data and checkpoints, put together from the store."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workflow_lib.batching.generator import Step, to_device
from workflow_lib.batching.placement import cut, deal, level
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.files import remove_folder
from workflow_lib.core.processes import host_name
from workflow_lib.core.redaction import redact_settings
from workflow_lib.core.units import plural
from workflow_lib.models.router_loss import STEP_ROUTING, StepRouting
from workflow_lib.models.rows import Rows
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.assembly import (
    build_model,
    hollow_model,
    model_tensors,
    open_batches,
    stored_buffers,
    verify_model,
)
from workflow_lib.training.attempts import Attempt, Orders
from workflow_lib.training.baselines import Baselines
from workflow_lib.training.checkpoints import CheckpointReader, write_checkpoint, write_tensors
from workflow_lib.training.engines.interface import DTYPES, Engine, Setup, Update
from workflow_lib.training.environment import Hardware, Software
from workflow_lib.training.kernels import choose_kernels, use_kernels, workload_of
from workflow_lib.training.provenance import LOOP_VERSION, Provenance, Stretch
from workflow_lib.training.pulse import Phase, Pulse
from workflow_lib.training.store import Store
from workflow_lib.training.world import World, choose_precision, device_name

EVALUATED_AT_ONCE = 256
"""Samples for each rank. Bounds the outputs that are held, and the time between two pulses."""

log = logging.getLogger(__name__)


class Trainer:
    engine: Engine
    """Set by `start`."""

    def __init__(self, attempt: Attempt, orders: Orders, world: World, pulse: Pulse, staged: Path | None) -> None:
        self.store = store = Store(orders.store)
        self.world = world
        self.pulse = pulse
        self.learner = store.spec.task.learner(store.spec.head)
        self.baselines = Baselines(store)
        self._saves_adapter_alone = store.spec.training.lora is not None
        self.placement = placement = orders.placement
        self.data_rank = placement.parallel.data_rank(world.rank)
        self.speaks = placement.parallel.speaks_for_share(world.rank)
        self.batches = open_batches(store, placement.batching, self.data_rank, placement.topology, staged)
        self.batches.seek(orders.resume_step)
        self._scratch = store.root / f".start-{attempt.number}{'-trial' * orders.trial}.partial"
        self._precision = choose_precision(store.spec.training.precision, world.device)
        self._resumed = store.checkpoint(orders.resume_step) if orders.resume_step else None
        self._earlier = Provenance.read(self._resumed / PROVENANCE).stretches if self._resumed else []
        hosts = world.gather(host_name())
        self._stretch = self._begin_stretch(attempt, orders, hosts) if world.leads else None

    def start(self) -> None:
        """Ranks build the model without weights, and read only their part of it from a checkpoint."""
        placement, store, world = self.placement, self.store, self.world
        unscored = world.broadcast(self.baselines.missing() if world.leads else [])
        needs_base = not self._resumed or self._saves_adapter_alone or bool(unscored)
        parameters = world.broadcast(self._check_and_unpack_base(needs_base) if world.leads else [])
        gc.collect()
        model = hollow_model(store, placement.parallel, placement.batching.packed, parameters)
        use_kernels(world.broadcast(self._choose_kernels(model) if world.leads else []), world.device)
        self.engine = placement.parallel.start(Setup(model, store.spec.training, self._precision, world))
        self._net, self._has_router_loss = model.net, model.router_loss is not None
        if needs_base:
            self._read(self._scratch, with_optimizer=False, trained_only=False)
        if unscored:
            if world.leads:
                log.info("Scoring %s with the starting model.", plural(sum(len(p.numbers) for p in unscored), "sample"))
            self.baselines.compute(unscored, lambda samples: self.evaluate(samples)[1])
        if self._resumed:
            self.load(self._resumed)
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

        return self.engine.train_step(self._with_routing(step.to(device)), rate, enter)

    def evaluate(self, samples: Sequence[Sample]) -> tuple[float, list[Any]]:
        """On the leader, the summed loss and each sample's scores. Each counts once, at any world size."""
        loss, results, size = 0.0, list[Any](), EVALUATED_AT_ONCE * self.placement.parallel.data_ranks
        for start in range(0, len(samples), size):
            self.pulse.enter("validate")
            shares = self.world.gather(list(self._evaluate_share(samples[start : start + size])))
            loss += sum(batch_loss for share in shares for batch_loss, _ in share)
            found = {number: result for share in shares for _, batch in share for number, result in batch.items()}
            results += [found[number] for number in sorted(found)]
        return loss, results

    def save(self, folder: Path, step: int, *, resumable: bool = True, final: bool = False) -> None:
        self.pulse.enter("save")
        state = self.engine.state(resumable, self._saves_adapter_alone)
        state |= stored_buffers(self._net) | {"step": torch.tensor(step)}
        write_checkpoint(folder, state, self.world, partial(self._provenance, step, resumable, final))

    def load(self, checkpoint: Path) -> None:
        self._read(checkpoint, with_optimizer=True, trained_only=self._saves_adapter_alone)

    def _with_routing(self, step: Step) -> Step:
        """Gives each micro-batch the whole step's counts of tokens by expert, so that placement changes no loss.

        Unless the step is one batch, counting them takes a forward pass of its own, without gradients.
        """
        if not self._has_router_loss or len(step) * self.placement.parallel.data_ranks == 1:
            return step
        outputs = self.engine.evaluate(step.micro_batches)
        own = [output.expert_counts.cpu() for output in outputs if output.expert_counts is not None and self.speaks]
        counts = self.world.broadcast(sum(counts for rank in self.world.gather(own) for counts in rank))
        routing = StepRouting(torch.as_tensor(counts), step.targets)
        return replace(step, micro_batches=[batch | {STEP_ROUTING: routing} for batch in step])

    def _begin_stretch(self, attempt: Attempt, orders: Orders, hosts: list[str]) -> Stretch:
        placement, device, software = self.placement, self.world.device, Software.current()
        if not placement.sensitive:
            self.store.private.keep_diffs(software.diffs())
        return Stretch(
            attempt=attempt.number,
            first_step=orders.resume_step + 1,
            last_step=orders.resume_step,
            began=_now(),
            ended=_now(),
            parallel=redact_settings(placement.parallel.model_dump(mode="json")),
            batching=placement.batching.model_dump(mode="json"),
            device=device_name(device),
            precision=self._precision,
            threads=torch.get_num_threads(),
            hardware=Hardware.current(hosts, torch.version.cuda if device.type == "cuda" else None),
            slurm_job=placement.slurm_job,
            software=software,
            loop_version=LOOP_VERSION,
        )

    def _choose_kernels(self, model: TaskModel) -> list[str]:
        workload = workload_of(model, self.world.device, DTYPES[self._precision], self.store.spec.longest)
        chosen = choose_kernels(model, self.placement.parallel, self.placement.batching.packed, workload)
        self._stretch = self._stretch and self._stretch.model_copy(update={"kernels": tuple(chosen)})
        return chosen

    def _provenance(self, step: int, resumable: bool, final: bool, files: dict[str, str]) -> Provenance:
        own = [self._stretch.model_copy(update={"last_step": step, "ended": _now()})] if self._stretch else []
        return self.store.provenance(step, [*self._earlier, *own], resumable, final, files)

    def _read(self, folder: Path, with_optimizer: bool, trained_only: bool) -> None:
        self.pulse.enter("load")
        read = CheckpointReader(folder)
        self.engine.restore(read, with_optimizer, trained_only)
        read(stored_buffers(self._net))

    def _evaluate_share(self, samples: Sequence[Sample]) -> Iterator[tuple[float, dict[int, Any]]]:
        """This rank's micro-batches: the loss of each, and its samples' results by their number."""
        batching = self.placement.batching
        rows = Rows(batching.packed, self.store.spec.tokenizer.pad_id)
        lengths = np.array([len(sample.fields[INPUT_IDS]) for sample in samples])
        hands = deal(np.arange(len(samples)), lengths, self.placement.parallel.data_ranks)
        mine = level([cut(hand, lengths, batching) for hand in hands])[self.data_rank]
        chosen = [[samples[number] for number in numbers] for numbers in mine]
        outputs = self.engine.evaluate(
            [to_device(self.learner.collate(batch, rows), self.world.device) for batch in chosen]
        )
        for numbers, batch, output in zip(mine, chosen, outputs, strict=True) if self.speaks else ():
            if numbers:
                yield (
                    float(output.loss),
                    dict(zip(numbers, self.learner.split_scores(batch, output.scores), strict=True)),
                )

    def _check_and_unpack_base(self, unpack: bool) -> list[str]:
        """The one place where a whole model is held, by one rank. Returns the names of its parameters."""
        parallel, batching = self.placement.parallel, self.placement.batching
        facts = (parallel.engine, plural(self.world.size, "rank"), device_name(self.world.device), self._precision)
        log.info("Training with %s on %s (%s, %s), %s.", *facts, batching.strategy)
        model = build_model(self.store, packed=False)
        parameters = [name for name, _ in model.net.named_parameters()]
        if unpack:
            write_tensors(self._scratch, model_tensors(model.net))
        verify_model(model, self.store, batching.packed, self.world.device)
        return parameters


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
