"""Puts together one rank's model, engine and data from the store, and offers the operations that the loop calls.

The store is the training's folder. An attempt is one launch of its processes, and a segment is provenance's record of
the steps that one attempt trained.
"""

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
from workflow_lib.core.formatting import format_count
from workflow_lib.core.processes import host_name
from workflow_lib.core.redaction import redact_settings
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.router_loss import ROUTING_STATS_KEY, RoutingStats
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training import builders
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.checkpoints import CheckpointReader, write_checkpoint
from workflow_lib.training.distributed import DTYPES, DistributedContext, get_device_name, resolve_precision
from workflow_lib.training.engines.interface import Engine, EngineSetup, StepResult
from workflow_lib.training.environment import HardwareInfo, SoftwareInfo
from workflow_lib.training.kernel_selection import build_workload, enable_fused_kernels, select_fused_kernels
from workflow_lib.training.optimizer import get_trainable_parameters, weight_key
from workflow_lib.training.phase_tracker import Phase, PhaseTracker
from workflow_lib.training.provenance import LOOP_VERSION, Provenance, TrainingSegment
from workflow_lib.training.reference_logprobs import ReferenceLogProbs
from workflow_lib.training.store import RunStore

EVAL_CHUNK_SIZE = 256
"""Each rank evaluates this many samples at a time, which bounds the outputs held and the watchdog's wait."""

log = logging.getLogger(__name__)


class Trainer:
    """Trains, evaluates, saves and loads on one rank. Every rank must make the same calls in the same order."""

    engine: Engine
    """Spreads the model over the ranks, with DDP, FSDP2 or DeepSpeed. It exists once `setup` has run."""

    def __init__(
        self, attempt: Attempt, launch: LaunchSpec, world: DistributedContext, phases: PhaseTracker, staged: Path | None
    ) -> None:
        """Opens the batches after the step that `launch` resumes from. `staged` holds this node's copy of the data.

        Rank 0 also saves the code's uncommitted diffs in the store's private folder, unless a dataset is sensitive.
        """
        self.store = store = RunStore(launch.store)
        self.world = world
        self.phase_tracker = phases
        self.learner = store.spec.task.learner(store.spec.head)
        """The task's code that collates samples and measures the model's outputs."""
        self.reference_logprobs = ReferenceLogProbs(store)
        """The untrained model's log-probabilities of each sample, for a task such as DPO."""
        self._parallel, self._batching = launch.placement.parallel, launch.placement.batching
        self._dp_rank, topology = self._parallel.dp_rank(world.rank), launch.placement.topology
        self.reports_metrics = self._parallel.reports_metrics(world.rank)
        """Whether this rank's loss and samples count, rather than repeat another rank's."""
        self.batches = builders.build_batch_generator(store, self._batching, self._dp_rank, topology, staged)
        """Yields this rank's micro-batches for each remaining step."""
        self.batches.seek(launch.resume_step)
        self._precision = resolve_precision(store.spec.training.precision, world.device)
        self._resume_step = launch.resume_step
        self._earlier_segments = store.read_provenance(launch.resume_step).stretches if launch.resume_step else []
        hosts = world.gather(host_name())
        self._segment = self._begin_segment(attempt, launch, hosts) if world.is_main_process else None

    def setup(self) -> None:
        """Builds the engine, loads the weights, and computes any reference log-probabilities that are missing.

        Each rank builds the model on the meta device, and reads only its own shards from the base model's files.
        """
        store, world, is_main = self.store, self.world, self.world.is_main_process
        if is_main:
            ranks, device = format_count(world.world_size, "rank"), get_device_name(world.device)
            engine, strategy = self._parallel.engine, self._batching.strategy
            log.info("Training with %s on %s (%s, %s), %s.", engine, ranks, device, self._precision, strategy)
        unscored = world.broadcast(self.reference_logprobs.find_missing_chunks() if is_main else [])
        builder = builders.ModelBuilder.from_store(store, world.device)
        model, sources = builder.build_for_engine(self._parallel, self._batching.packed)
        self._net, self._has_router_loss = model.net, model.router_loss is not None
        self._names, self._trainable = list(sources), set(get_trainable_parameters(model.net))
        self._saved = self._trainable | {name for name, source in sources.items() if not source.is_pretrained}
        enable_fused_kernels(world.broadcast(self._select_kernels(model) if is_main else []), world.device)
        self.engine = self._parallel.build_engine(EngineSetup(model, store.spec.training, self._precision, world))

        show_progress = partial(self.phase_tracker.enter, "load")
        restored = self._trainable if self._resume_step and not unscored else set()
        self.engine.load_weights(
            {name: sources[name].with_callback(show_progress) for name in sources if name not in restored}
        )
        if unscored and is_main:
            count = sum(len(chunk.sample_indices) for chunk in unscored)
            log.info("Scoring %s with the starting model.", format_count(count, "sample"))
        if unscored:
            self.reference_logprobs.compute(unscored, lambda samples: self.evaluate(samples)[1])
        if self._resume_step:
            self.load_checkpoint(store.checkpoint_dir(self._resume_step))
        world.barrier()

    def train_step(self, step: Step, lr: float) -> StepResult:
        """Makes one optimizer step. Dropout is seeded by step, rank and micro-batch, so a resumed run repeats it."""
        device, seed = self.world.device, self.store.spec.training.seed
        # Ranks that split a layer must drop the same activations.
        dropout_rank = self.world.rank // self._parallel.tensor_parallel_size

        def on_phase(phase: Phase, micro_batch: int) -> None:
            if phase == "forward":
                torch.manual_seed(derive_seed(seed, "dropout", step.number, dropout_rank, micro_batch))
            elif phase == "backward" and device.type == "cuda" and self.world.world_size > 1:
                torch.cuda.current_stream().synchronize()  # so that the forward time can show a straggler
            self.phase_tracker.enter(phase, step.number)

        return self.engine.train_step(self._attach_expert_counts(step.to(device)), lr, on_phase)

    def evaluate(self, samples: Sequence[Sample]) -> tuple[float, list[Any]]:
        """Returns the summed loss and each sample's raw outputs on rank 0, and 0 and an empty list on the other ranks.

        The outputs are those of `Learner.split_scores`, such as class probabilities.
        Every rank passes the same samples. Each sample counts once, at any world size.
        """
        loss, scores, size = 0.0, list[Any](), EVAL_CHUNK_SIZE * self._parallel.dp_size
        for start in range(0, len(samples), size):
            self.phase_tracker.enter("validate")
            by_rank = self.world.gather(list(self._evaluate_local_samples(samples[start : start + size])))
            loss += sum(batch_loss for batches in by_rank for batch_loss, _ in batches)
            by_index = {index: score for batches in by_rank for _, batch in batches for index, score in batch.items()}
            scores += [by_index[index] for index in sorted(by_index)]
        return loss, scores

    def save_checkpoint(self, folder: Path, step: int, *, resumable: bool = True, final: bool = False) -> None:
        """Saves the weights, and if `resumable`, the optimizer's state.

        Frozen weights that the base model's files hold are left out. `final` records in the provenance that
        training is complete at this step.
        """
        self.phase_tracker.enter("save")
        state = self.engine.state_dict(self._saved, resumable)
        state |= builders.get_persistent_buffers(self._net) | {"step": torch.tensor(step)}
        write_checkpoint(folder, state, self.world, partial(self._build_provenance, step, resumable, final))

    def load_checkpoint(self, folder: Path) -> None:
        """Restores the weights and the optimizer's state from a resumable checkpoint."""
        self.phase_tracker.enter("load")
        reader = CheckpointReader(folder)
        keys = reader.get_sources()
        self.engine.load_state(reader, self._trainable | {name for name in self._names if weight_key(name) in keys})
        reader(builders.get_persistent_buffers(self._net))

    def release_model(self) -> None:
        """Frees the weights and the optimizer's state. The trainer cannot be used afterwards."""
        del self.engine, self._net
        gc.collect()

    def _attach_expert_counts(self, step: Step) -> Step:
        """Gives each micro-batch the whole step's token count per expert, so that the split changes no router loss.

        Unless the step is a single micro-batch, the counting takes an extra forward pass, without gradients.
        """
        if not self._has_router_loss or len(step) * self._parallel.dp_size == 1:
            return step
        outputs = self.engine.evaluate(step.micro_batches)
        local = [out.expert_counts.cpu() for out in outputs if out.expert_counts is not None and self.reports_metrics]
        total = self.world.broadcast(sum(counts for rank_counts in self.world.gather(local) for counts in rank_counts))
        routing = RoutingStats(torch.as_tensor(total), step.targets)
        return replace(step, micro_batches=[batch | {ROUTING_STATS_KEY: routing} for batch in step])

    def _begin_segment(self, attempt: Attempt, launch: LaunchSpec, hosts: list[str]) -> TrainingSegment:
        """Returns this attempt's entry for provenance, and saves any uncommitted diffs in the private folder."""
        device, software = self.world.device, SoftwareInfo.collect()
        if not launch.placement.sensitive:
            self.store.private.save_diffs(software.uncommitted_diffs())
        return TrainingSegment(
            attempt=attempt.number,
            first_step=launch.resume_step + 1,
            last_step=launch.resume_step,
            began=_now(),
            ended=_now(),
            parallel=redact_settings(self._parallel.model_dump(mode="json")),
            batching=self._batching.model_dump(mode="json"),
            device=get_device_name(device),
            precision=self._precision,
            threads=torch.get_num_threads(),
            hardware=HardwareInfo.collect(hosts, torch.version.cuda if device.type == "cuda" else None),
            slurm_job=launch.placement.slurm_job,
            software=software,
            loop_version=LOOP_VERSION,
        )

    def _select_kernels(self, model: TaskModel) -> list[str]:
        workload = build_workload(model, self.world.device, DTYPES[self._precision], self.store.spec.longest)
        names = select_fused_kernels(model, self._parallel, self._batching.packed, workload)
        self._segment = self._segment and self._segment.model_copy(update={"kernels": tuple(names)})
        return names

    def _build_provenance(self, step: int, resumable: bool, final: bool, digests: dict[str, str]) -> Provenance:
        current = [self._segment.model_copy(update={"last_step": step, "ended": _now()})] if self._segment else []
        return self.store.build_provenance(step, self._earlier_segments + current, resumable, final, digests)

    def _evaluate_local_samples(self, samples: Sequence[Sample]) -> Iterator[tuple[float, dict[int, Any]]]:
        """Yields the loss of each of this rank's micro-batches, with its samples' scores by index in `samples`."""
        collator = SequenceCollator(self._batching.packed, self.store.spec.tokenizer.pad_id)
        lengths = np.array([len(sample.fields[INPUT_IDS]) for sample in samples])
        by_rank = partition_by_cost(np.arange(len(samples)), lengths, self._parallel.dp_size)
        local = pad_microbatches([split_microbatches(part, lengths, self._batching) for part in by_rank])[self._dp_rank]
        batches = [[samples[index] for index in indices] for indices in local]
        inputs = [to_device(self.learner.collate(batch, collator), self.world.device) for batch in batches]
        outputs = self.engine.evaluate(inputs)
        if not self.reports_metrics:
            return
        for indices, batch, output in zip(local, batches, outputs, strict=True):
            if indices:
                scores = self.learner.split_scores(batch, output.scores)
                yield float(output.loss), dict(zip(indices, scores, strict=True))


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
