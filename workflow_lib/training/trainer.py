"""Puts together one rank's model, engine and data from the store, and offers the operations that the loop calls.

The store is the training's folder. An attempt is one launch of its processes, and a segment is provenance's record of
the steps that one attempt trained.
"""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from workflow_lib.batching.generator import Batch, Step, as_tensors, to_device
from workflow_lib.batching.placement import pad_microbatches, partition_by_cost, split_microbatches
from workflow_lib.batching.transfer import StepCopier
from workflow_lib.core.devices import seed_generators
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_count
from workflow_lib.core.processes import host_name
from workflow_lib.core.redaction import redact_settings
from workflow_lib.kernels.attention.sdpa import disable_cudnn_attention
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.compilation import compile_layers, explain_compiler_errors
from workflow_lib.models.packable import TESTED_TYPES
from workflow_lib.models.padded_attention import use_masks_without_reads
from workflow_lib.models.router_loss import ROUTING_STATS_KEY, RoutingStats
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training import builders
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.checkpoint_writer import CheckpointWriter
from workflow_lib.training.checkpoints import CheckpointReader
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
from workflow_lib.training.environment import HardwareInfo, SoftwareInfo
from workflow_lib.training.flops import FlopsEstimator, get_peak_flops, measure_peak_flops
from workflow_lib.training.kernel_selection import build_workload, enable_fused_kernels, select_fused_kernels
from workflow_lib.training.optimizer import get_trainable_parameters, weight_key
from workflow_lib.training.phase_tracker import Phase, PhaseTracker
from workflow_lib.training.provenance import LOOP_VERSION, Provenance, TrainingSegment
from workflow_lib.training.reference_logprobs import ReferenceLogProbs
from workflow_lib.training.step_reports import RankStats
from workflow_lib.training.store import RunStore

EVAL_CHUNK_SIZE = 256
"""Each rank evaluates this many samples at a time, which bounds the outputs held and the watchdog's wait."""

log = logging.getLogger(__name__)


class Trainer:
    """Trains, evaluates, saves and loads on one rank. Every rank must make the same calls in the same order."""

    engine: Engine
    """Spreads the model over the ranks, with DDP, FSDP2 or DeepSpeed. It exists once `setup` has run."""
    is_compiled: bool
    """Whether the layers go through torch.compile. It exists once `setup` has run."""
    peak_flops: float
    """The peak rate of all ranks' devices together, which the MFU is a fraction of. It exists once `setup` has run."""

    def __init__(
        self, attempt: Attempt, launch: LaunchSpec, world: DistributedContext, phases: PhaseTracker, staged: Path | None
    ) -> None:
        """Opens the batches after the step that `launch` resumes from. `staged` holds this node's copy of the data.

        Rank 0 also saves the code's uncommitted diffs in the store's private folder, unless a dataset is sensitive.
        """
        self.store = store = RunStore(launch.store)
        self.world = world
        self.phase_tracker = phases
        self.phase_timer = PhaseTimer(world.device)
        """Times the phases of a step on the device, where `phase_tracker` times them on the host."""
        self._copier = StepCopier(world.device)
        self._checkpoint_writer: CheckpointWriter | None = None
        self._execution = launch.placement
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
        self._flops = FlopsEstimator.from_model(model.net)
        self._num_trainable = sum(param.numel() for param in get_trainable_parameters(model.net).values())
        disable_cudnn_attention()
        if not store.spec.plugin_code:  # a plugin's task may pad at the start
            use_masks_without_reads(DTYPES[self._precision])
        compiled, kernels, self.peak_flops = world.broadcast(
            self._examine_device(model) if is_main else (CompileDecision(), [], 0.0)
        )
        enable_fused_kernels(kernels, world.device)
        self._row_sizes, self.is_compiled = compiled.row_sizes, compiled.enabled
        if self.is_compiled:
            compile_layers(model.net, dynamic=not compiled.row_sizes)
        setup = EngineSetup(model, store.spec.training, self._precision, world, self._collate_probe_batch())
        self.engine = self._parallel.build_engine(setup)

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
        with explain_compiler_errors():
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

    def save_checkpoint(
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
        self.phase_tracker.enter("save")
        in_background = in_background and self._has_room_for_copy()
        state = self.engine.state_dict(self._saved, resumable, copy=in_background) | {"step": torch.tensor(step)}
        state |= {
            key: buffer.to("cpu", copy=True) for key, buffer in builders.get_persistent_buffers(self._net).items()
        }
        provenance = self._build_provenance(step, resumable, final) if self.world.is_main_process else None
        self._checkpoint_writer = writer = CheckpointWriter(folder, self.world, provenance, on_commit)
        (writer.save_in_background if in_background else writer.save)(state)

    def check_save(self, *, wait: bool) -> None:
        """Raises if a save in the background has failed. With `wait`, it first waits for that save to end."""
        if (writer := self._checkpoint_writer) and (wait or not writer.is_writing):
            if wait:
                self.phase_tracker.enter("save")
            self._checkpoint_writer = None
            writer.wait()

    @contextmanager
    def finishing_saves(self) -> Iterator[None]:
        """Lets a save in the background finish if the block raises, since that checkpoint is from before the error."""
        try:
            yield
        except Exception:
            if self._checkpoint_writer:
                with suppress(ShardlineError, OSError, RuntimeError):  # the first error is the one to report
                    self._checkpoint_writer.wait()
            raise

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
        total = torch.stack([out.expert_counts for out in outputs if out.expert_counts is not None]).sum(0)
        total *= self.reports_metrics
        self.world.all_reduce_(total)
        routing = RoutingStats(total, step.targets)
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

    def _examine_device(self, model: TaskModel) -> tuple[CompileDecision, list[str], float]:
        """Returns, and logs, whether to compile, the fused kernels to use, and the peak rate of all devices."""
        device, dtype = self.world.device, DTYPES[self._precision]
        peak = get_peak_flops(get_device_name(device), self._precision)
        compiled = decide_compilation(self.store, self._execution, model.net, device, peak)
        source = "the maker's figure" if peak else "as measured on square matrices"
        peak = peak or measure_peak_flops(device, dtype)
        log.info("The MFU is a fraction of %.3g TFLOP/s for each rank, %s.", peak / 1e12, source)
        workload = build_workload(model, device, dtype, self.store.spec.longest)
        names = select_fused_kernels(model, self._parallel, self._batching.packed, workload, compiled=compiled.enabled)
        recorded = {"kernels": tuple(names), "compiled": compiled.enabled}
        self._segment = self._segment and self._segment.model_copy(update=recorded)
        return compiled, names, peak * self.world.world_size

    def _collate_probe_batch(self) -> Batch | None:
        """Returns a micro-batch without samples, if the task and the model use the same parameters on every batch."""
        spec = self.store.spec
        if spec.plugin_code or spec.hf_config["model_type"] not in TESTED_TYPES:
            return None
        collator = SequenceCollator(self._batching.packed, spec.tokenizer.pad_id)
        return to_device(self.learner.collate([], collator), self.world.device)

    def _has_room_for_copy(self) -> bool:
        """Returns whether the node's memory holds a copy of the state. For GPUs, `check_model` has allowed for it."""
        ranks = self._parallel.ranks_per_node
        free: float = psutil.virtual_memory().available
        if self._execution.memory_bytes:
            free = min(free, self._execution.memory_bytes - ranks * get_peak_memory(self.world.device))
        if self.world.device.type == "cuda" or free > 2 * ranks * 12 * self._num_trainable / self.world.world_size:
            return True
        if self.world.is_main_process:
            log.info("Training waits for this save, since the free memory is too small for a copy of the state.")
        return False

    def _build_provenance(self, step: int, resumable: bool, final: bool) -> Provenance:
        current = [self._segment.model_copy(update={"last_step": step, "ended": _now()})] if self._segment else []
        return self.store.build_provenance(step, self._earlier_segments + current, resumable, final, digests={})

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
