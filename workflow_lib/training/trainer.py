"""Puts together one rank's model, engine and data from the store, and offers the operations that the loop calls.

The store is the training's folder. An attempt is one launch of its processes.
"""

import gc
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workflow_lib.batching.generator import Batch, Step, as_tensors, to_device
from workflow_lib.batching.placement import pad_microbatches, partition_by_cost, split_microbatches
from workflow_lib.batching.row_sizes import RowSizes
from workflow_lib.batching.transfer import StepCopier
from workflow_lib.core.devices import seed_generators
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.formatting import format_count, format_duration
from workflow_lib.kernels.attention.sdpa import disable_cudnn_attention
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.compilation import compile_layers, count_graphs, explain_compiler_errors
from workflow_lib.models.packable import TESTED_TYPES
from workflow_lib.models.padded_attention import masks_without_reads
from workflow_lib.models.router_loss import ROUTING_STATS_KEY, RoutingStats
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training import builders
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.checkpointer import Checkpointer, begin_segment
from workflow_lib.training.compile_decision import CompileDecision, decide_compilation
from workflow_lib.training.device_timing import PhaseTimer
from workflow_lib.training.distributed import (
    DTYPES,
    DistributedContext,
    get_device_name,
    get_peak_memory,
    resolve_precision,
)
from workflow_lib.training.engines.interface import Engine, EngineSetup, StepResult
from workflow_lib.training.engines.native import TorchEngine
from workflow_lib.training.flops import FlopsEstimator, get_peak_flops, measure_peak_flops
from workflow_lib.training.kernel_selection import build_workload, enable_fused_kernels, select_fused_kernels
from workflow_lib.training.phase_tracker import Phase, PhaseTracker
from workflow_lib.training.reference_logprobs import ReferenceLogProbs
from workflow_lib.training.step_reports import RankStats
from workflow_lib.training.store import RunStore

EVAL_CHUNK_SIZE = 256
"""Each rank evaluates this many samples at a time, which bounds the outputs held and the watchdog's wait."""

log = logging.getLogger(__name__)


class Trainer:
    """Trains and evaluates on one rank. Every rank must make the same calls in the same order."""

    engine: Engine
    """Spreads the model over the ranks, with DDP, FSDP2 or DeepSpeed. It exists once `setup` has run."""
    checkpointer: Checkpointer
    """Saves and loads the engine's state. It exists once `setup` has run."""
    is_compiled: bool
    """Whether the layers go through torch.compile. It exists once `setup` has run."""
    peak_flops: float
    """The peak rate of all ranks' devices together, which the MFU is a fraction of. It exists once `setup` has run."""

    def __init__(
        self, attempt: Attempt, launch: LaunchSpec, world: DistributedContext, phases: PhaseTracker, staged: Path | None
    ) -> None:
        """Opens the batches after the step that `launch` resumes from. `staged` holds this node's copy of the data."""
        self.store = store = RunStore(launch.store)
        self.world = world
        self.phase_tracker = phases
        self.phase_timer = PhaseTimer(world.device)
        """Times the phases of a step on the device, where `phase_tracker` times them on the host."""
        self._copier = StepCopier(world.device)
        self._launch = launch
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
        self._segment = begin_segment(store, attempt, launch, world)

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
        self._has_router_loss = model.router_loss is not None
        self._flops = FlopsEstimator.from_model(model.net)
        disable_cudnn_attention()
        compiled, kernels, self.peak_flops = world.broadcast(
            self._examine_device(model) if is_main else (CompileDecision(), [], 0.0)
        )
        enable_fused_kernels(kernels, world.device)
        self._row_sizes, self.is_compiled = compiled.row_sizes, compiled.enabled
        if self.is_compiled:
            compile_layers(model.net, dynamic=not compiled.row_sizes)
        segment = self._segment and self._segment.model_copy(
            update={"kernels": tuple(kernels), "compiled": compiled.enabled}
        )
        self.checkpointer = Checkpointer(store, self._launch, world, self.phase_tracker, model.net, sources, segment)
        setup = EngineSetup(model, store.spec.training, self._precision, world, self._collate_probe_batch())
        with self._build_masks_without_reads():  # DDP runs the probe batch
            self.engine = self.checkpointer.engine = self._parallel.build_engine(setup)

        show_progress, resume_step = partial(self.phase_tracker.enter, "load"), self._launch.resume_step
        restored = self.checkpointer.trainable_names if resume_step and not unscored else set()
        self.engine.load_weights(
            {name: sources[name].with_callback(show_progress) for name in sources if name not in restored}
        )
        if unscored and is_main:
            count = sum(len(chunk.sample_indices) for chunk in unscored)
            log.info("Scoring %s with the starting model.", format_count(count, "sample"))
        if unscored:
            self.reference_logprobs.compute(unscored, lambda samples: self.evaluate(samples)[1])
        if self._row_sizes and setup.probe_batch:
            self._compile_all_sizes(self._row_sizes, setup.probe_batch)
        if resume_step:
            self.checkpointer.load(store.checkpoint_dir(resume_step))
        world.barrier()

    def train_step(self, step: Step, lr: float) -> StepResult:
        """Makes one optimizer step. Dropout is seeded by step, rank and micro-batch, so a resumed run repeats it."""
        seed = self.store.spec.training.seed
        # Ranks that split a layer must drop the same activations.
        dropout_rank = self.world.rank // self._parallel.tensor_parallel_size

        def on_phase(phase: Phase, micro_batch: int) -> None:
            if phase == "forward":
                seed_generators(derive_seed(seed, "dropout", step.number, dropout_rank, micro_batch), self.world.device)
            self.phase_tracker.enter(phase, step.number)
            self.phase_timer.enter(phase)

        if self._row_sizes:
            step = replace(step, micro_batches=[self._row_sizes.pad(as_tensors(batch)) for batch in step])
        with explain_compiler_errors(), self._build_masks_without_reads():
            result = self.engine.train_step(self._attach_expert_counts(self._copier(step)), lr, on_phase)
        self.phase_timer.enter("sync")
        return result

    def count_flops(self, step: Step) -> float:
        """Returns the model's floating-point operations on this rank's share of a step."""
        return sum(map(self._flops.count_batch, step)) if step.tokens else 0.0

    def collect_stats(self, step: Step, wants_pause: bool) -> RankStats:
        """Returns this rank's measurements of the step that it has just queued."""
        seconds = self.phase_tracker.pop_phase_seconds()
        return RankStats(
            wants_pause=wants_pause,
            tokens=step.tokens,
            flops=self.count_flops(step),
            is_counted=self.reports_metrics,
            busy_seconds=sum(seconds[phase] for phase in ("data", "forward", "backward", "update", "pipeline")),
            data_seconds=seconds["data"],
            forward_seconds=self.phase_timer.pop_seconds()["forward"],
            peak_memory=get_peak_memory(self.world.device),
        )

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

    def release_model(self) -> None:
        """Frees the weights and the optimizer's state. The trainer cannot be used afterwards."""
        del self.engine, self.checkpointer
        gc.collect()

    def _attach_expert_counts(self, step: Step) -> Step:
        """Gives each micro-batch the whole step's token count per expert, so that the split changes no router loss.

        Unless the step is a single micro-batch, the counting takes an extra forward pass, without gradients.
        """
        if not self._has_router_loss or len(step) * self._parallel.dp_size == 1:
            return step
        outputs = self.engine.evaluate(step.micro_batches)
        total = torch.stack([out.expert_counts for out in outputs if out.expert_counts is not None]).sum(0)
        total *= self.reports_metrics
        self.world.all_reduce_(total)
        routing = RoutingStats(total, step.targets)
        return replace(step, micro_batches=[batch | {ROUTING_STATS_KEY: routing} for batch in step])

    def _build_masks_without_reads(self) -> AbstractContextManager[None]:
        """Returns the context for forward passes. It does nothing for a plugin's task, which may pad at the start."""
        return nullcontext() if self.store.spec.plugin_code else masks_without_reads(DTYPES[self._precision])

    def _compile_all_sizes(self, row_sizes: RowSizes, probe_batch: Batch) -> None:
        """Compiles on all ranks at once. In the steps, all would wait whenever any rank met a new size."""
        if not isinstance(self.engine, TorchEngine):
            return
        began, graphs_before = time.perf_counter(), count_graphs()
        for size in row_sizes.sizes:
            self.phase_tracker.enter("load")
            with explain_compiler_errors():
                self.engine.warm_up(row_sizes.pad(probe_batch, size))
        if self.world.is_main_process:
            graphs, seconds = format_count(count_graphs() - graphs_before, "graph"), time.perf_counter() - began
            log.info("torch.compile made %s in %s.", graphs, format_duration(seconds))

    def _examine_device(self, model: TaskModel) -> tuple[CompileDecision, list[str], float]:
        """Returns, and logs, whether to compile, the fused kernels to use, and the peak rate of all devices."""
        device, dtype = self.world.device, DTYPES[self._precision]
        peak = get_peak_flops(get_device_name(device), self._precision)
        compiled = decide_compilation(self.store, self._launch.placement, model.net, device, peak)
        source = "the maker's figure" if peak else "as measured on square matrices"
        peak = peak or measure_peak_flops(device, dtype)
        log.info("The MFU is a fraction of %.3g TFLOP/s for each rank, %s.", peak / 1e12, source)
        workload = build_workload(model, device, dtype, self.store.spec.longest)
        names = select_fused_kernels(model, self._parallel, self._batching.packed, workload, compiled=compiled.enabled)
        return compiled, names, peak * self.world.world_size

    def _collate_probe_batch(self) -> Batch | None:
        """Returns a micro-batch without samples, if the task and the model use the same parameters on every batch."""
        spec = self.store.spec
        if spec.plugin_code or spec.hf_config["model_type"] not in TESTED_TYPES:
            return None
        collator = SequenceCollator(self._batching.packed, spec.tokenizer.pad_id)
        return to_device(self.learner.collate([], collator), self.world.device)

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
