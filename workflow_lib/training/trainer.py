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
from workflow_lib.batching.placement import pad_microbatches, partition_by_cost, split_microbatches
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.files import remove_folder
from workflow_lib.core.formatting import format_count
from workflow_lib.core.processes import host_name
from workflow_lib.core.redaction import redact_settings
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.router_loss import ROUTING_STATS_KEY, RoutingStats
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.builders import (
    build_batch_generator,
    build_meta_model,
    build_model,
    get_model_state,
    get_persistent_buffers,
    verify_model,
)
from workflow_lib.training.checkpoints import CheckpointReader, write_checkpoint, write_tensors
from workflow_lib.training.distributed import DistributedContext, get_device_name, resolve_precision
from workflow_lib.training.engines.interface import DTYPES, Engine, EngineSetup, StepResult
from workflow_lib.training.environment import HardwareInfo, SoftwareInfo
from workflow_lib.training.kernel_selection import build_workload, enable_fused_kernels, select_fused_kernels
from workflow_lib.training.phase_tracker import Phase, PhaseTracker
from workflow_lib.training.provenance import LOOP_VERSION, Provenance, TrainingSegment
from workflow_lib.training.reference_logprobs import ReferenceLogProbs
from workflow_lib.training.store import RunStore

EVAL_CHUNK_SIZE = 256
"""Samples for each rank. Bounds the outputs that are held, and the time between two pulses."""

log = logging.getLogger(__name__)


class Trainer:
    engine: Engine
    """Set by `start`."""

    def __init__(
        self,
        attempt: Attempt,
        launch_spec: LaunchSpec,
        world: DistributedContext,
        phase_tracker: PhaseTracker,
        staged_dir: Path | None,
    ) -> None:
        self.store = store = RunStore(launch_spec.store)
        self.world = world
        self.phase_tracker = phase_tracker
        self.learner = store.spec.task.learner(store.spec.head)
        self.reference_logprobs = ReferenceLogProbs(store)
        self._saves_adapter_only = store.spec.training.lora is not None
        self.execution = placement = launch_spec.placement
        self.dp_rank = placement.parallel.dp_rank(world.rank)
        self.reports_metrics = placement.parallel.reports_metrics(world.rank)
        self.batches = build_batch_generator(store, placement.batching, self.dp_rank, placement.topology, staged_dir)
        self.batches.seek(launch_spec.resume_step)
        self._base_weights_dir = store.root / f".start-{attempt.number}{'-trial' * launch_spec.trial}.partial"
        self._precision = resolve_precision(store.spec.training.precision, world.device)
        self._resume_dir = store.checkpoint_dir(launch_spec.resume_step) if launch_spec.resume_step else None
        self._earlier_segments = (
            Provenance.read(self._resume_dir / PROVENANCE_FILE).stretches if self._resume_dir else []
        )
        hosts = world.gather(host_name())
        self._segment = self._begin_segment(attempt, launch_spec, hosts) if world.is_main_process else None

    def setup(self) -> None:
        """Ranks build the model without weights, and read only their part of it from a checkpoint."""
        placement, store, world = self.execution, self.store, self.world
        unscored = world.broadcast(self.reference_logprobs.find_missing_chunks() if world.is_main_process else [])
        needs_base = not self._resume_dir or self._saves_adapter_only or bool(unscored)
        parameters = world.broadcast(self._verify_and_dump_base_model(needs_base) if world.is_main_process else [])
        gc.collect()
        model = build_meta_model(store, placement.parallel, placement.batching.packed, parameters)
        enable_fused_kernels(
            world.broadcast(self._select_kernels(model) if world.is_main_process else []), world.device
        )
        self.engine = placement.parallel.build_engine(EngineSetup(model, store.spec.training, self._precision, world))
        self._net, self._has_router_loss = model.net, model.router_loss is not None
        if needs_base:
            self._load_state(self._base_weights_dir, with_optimizer=False, trainable_only=False)
        if unscored:
            if world.is_main_process:
                log.info(
                    "Scoring %s with the starting model.",
                    format_count(sum(len(p.sample_indices) for p in unscored), "sample"),
                )
            self.reference_logprobs.compute(unscored, lambda samples: self.evaluate(samples)[1])
        if self._resume_dir:
            self.load_checkpoint(self._resume_dir)
        world.barrier()
        if world.is_main_process:
            remove_folder(self._base_weights_dir)

    def train_step(self, step: Step, lr: float) -> StepResult:
        device, seed = self.world.device, self.store.spec.training.seed
        # Ranks that split a layer must drop the same activations.
        drawer = self.world.rank // self.execution.parallel.tensor_parallel_size

        def enter(phase: Phase, micro_batch: int) -> None:
            if phase == "forward":
                torch.manual_seed(derive_seed(seed, "dropout", step.number, drawer, micro_batch))
            elif phase == "backward" and device.type == "cuda" and self.world.world_size > 1:
                torch.cuda.current_stream().synchronize()  # so that the forward time can show a straggler
            self.phase_tracker.enter(phase, step.number)

        return self.engine.train_step(self._attach_expert_counts(step.to(device)), lr, enter)

    def evaluate(self, samples: Sequence[Sample]) -> tuple[float, list[Any]]:
        """On the leader, the summed loss and each sample's scores. Each counts once, at any world size."""
        loss, results, size = 0.0, list[Any](), EVAL_CHUNK_SIZE * self.execution.parallel.dp_size
        for start in range(0, len(samples), size):
            self.phase_tracker.enter("validate")
            shares = self.world.gather(list(self._evaluate_local_samples(samples[start : start + size])))
            loss += sum(batch_loss for share in shares for batch_loss, _ in share)
            found = {number: result for share in shares for _, batch in share for number, result in batch.items()}
            results += [found[number] for number in sorted(found)]
        return loss, results

    def save_checkpoint(self, folder: Path, step: int, *, resumable: bool = True, final: bool = False) -> None:
        self.phase_tracker.enter("save")
        state = self.engine.state_dict(resumable, self._saves_adapter_only)
        state |= get_persistent_buffers(self._net) | {"step": torch.tensor(step)}
        write_checkpoint(folder, state, self.world, partial(self._build_provenance, step, resumable, final))

    def load_checkpoint(self, checkpoint: Path) -> None:
        self._load_state(checkpoint, with_optimizer=True, trainable_only=self._saves_adapter_only)

    def _attach_expert_counts(self, step: Step) -> Step:
        """Gives each micro-batch the whole step's counts of tokens by expert, so that placement changes no loss.

        Unless the step is one batch, counting them takes a forward pass of its own, without gradients.
        """
        if not self._has_router_loss or len(step) * self.execution.parallel.dp_size == 1:
            return step
        outputs = self.engine.evaluate(step.micro_batches)
        own = [
            output.expert_counts.cpu()
            for output in outputs
            if output.expert_counts is not None and self.reports_metrics
        ]
        counts = self.world.broadcast(sum(counts for rank in self.world.gather(own) for counts in rank))
        routing = RoutingStats(torch.as_tensor(counts), step.targets)
        return replace(step, micro_batches=[batch | {ROUTING_STATS_KEY: routing} for batch in step])

    def _begin_segment(self, attempt: Attempt, orders: LaunchSpec, hosts: list[str]) -> TrainingSegment:
        placement, device, software = self.execution, self.world.device, SoftwareInfo.collect()
        if not placement.sensitive:
            self.store.private.save_diffs(software.uncommitted_diffs())
        return TrainingSegment(
            attempt=attempt.number,
            first_step=orders.resume_step + 1,
            last_step=orders.resume_step,
            began=_now(),
            ended=_now(),
            parallel=redact_settings(placement.parallel.model_dump(mode="json")),
            batching=placement.batching.model_dump(mode="json"),
            device=get_device_name(device),
            precision=self._precision,
            threads=torch.get_num_threads(),
            hardware=HardwareInfo.collect(hosts, torch.version.cuda if device.type == "cuda" else None),
            slurm_job=placement.slurm_job,
            software=software,
            loop_version=LOOP_VERSION,
        )

    def _select_kernels(self, model: TaskModel) -> list[str]:
        workload = build_workload(model, self.world.device, DTYPES[self._precision], self.store.spec.longest)
        chosen = select_fused_kernels(model, self.execution.parallel, self.execution.batching.packed, workload)
        self._segment = self._segment and self._segment.model_copy(update={"kernels": tuple(chosen)})
        return chosen

    def _build_provenance(self, step: int, resumable: bool, final: bool, files: dict[str, str]) -> Provenance:
        own = [self._segment.model_copy(update={"last_step": step, "ended": _now()})] if self._segment else []
        return self.store.build_provenance(step, [*self._earlier_segments, *own], resumable, final, files)

    def _load_state(self, folder: Path, with_optimizer: bool, trainable_only: bool) -> None:
        self.phase_tracker.enter("load")
        read = CheckpointReader(folder)
        self.engine.load_state(read, with_optimizer, trainable_only)
        read(get_persistent_buffers(self._net))

    def _evaluate_local_samples(self, samples: Sequence[Sample]) -> Iterator[tuple[float, dict[int, Any]]]:
        """This rank's micro-batches: the loss of each, and its samples' results by their number."""
        batching = self.execution.batching
        rows = SequenceCollator(batching.packed, self.store.spec.tokenizer.pad_id)
        lengths = np.array([len(sample.fields[INPUT_IDS]) for sample in samples])
        hands = partition_by_cost(np.arange(len(samples)), lengths, self.execution.parallel.dp_size)
        mine = pad_microbatches([split_microbatches(hand, lengths, batching) for hand in hands])[self.dp_rank]
        chosen = [[samples[number] for number in numbers] for numbers in mine]
        outputs = self.engine.evaluate(
            [to_device(self.learner.collate(batch, rows), self.world.device) for batch in chosen]
        )
        for numbers, batch, output in zip(mine, chosen, outputs, strict=True) if self.reports_metrics else ():
            if numbers:
                yield (
                    float(output.loss),
                    dict(zip(numbers, self.learner.split_scores(batch, output.scores), strict=True)),
                )

    def _verify_and_dump_base_model(self, unpack: bool) -> list[str]:
        """The one place where a whole model is held, by one rank. Returns the names of its parameters."""
        parallel, batching = self.execution.parallel, self.execution.batching
        facts = (
            parallel.engine,
            format_count(self.world.world_size, "rank"),
            get_device_name(self.world.device),
            self._precision,
        )
        log.info("Training with %s on %s (%s, %s), %s.", *facts, batching.strategy)
        model = build_model(self.store, packed=False)
        parameters = [name for name, _ in model.net.named_parameters()]
        if unpack:
            write_tensors(self._base_weights_dir, get_model_state(model.net))
        verify_model(model, self.store, batching.packed, self.world.device)
        return parameters


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
