"""Computes the memory that a run needs on each rank's device and on each host, for training and for `predict`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from transformers import PreTrainedModel

from workflow_lib.checks.rehearsal import Rehearsal
from workflow_lib.checks.workloads import MicroBatch, Workload
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.core.formatting import format_bytes
from workflow_lib.inference.predictor import PADDED_BATCHING
from workflow_lib.models.loading import MAX_PARAMS_DRAWN_AT_ONCE
from workflow_lib.models.safetensors_files import MAX_SHARD_BYTES, MIN_SHARD_BYTES, NUM_SHARDS
from workflow_lib.models.weight_sources import get_weight_source
from workflow_lib.training.builders import defer_weights
from workflow_lib.training.distributed import DTYPES
from workflow_lib.training.engines.base import ParallelSettings
from workflow_lib.training.settings import Precision

GPU_CONTEXT_BYTES = 1e9
"""What is assumed for the CUDA context and NCCL's buffers on each GPU."""
FRAGMENTATION = 0.05
"""The share of the tensors' memory that the GPU's allocator is assumed to waste."""
PROCESS_BYTES, GPU_PROCESS_BYTES, WORKER_BYTES = 0.5e9, 2e9, 0.1e9
"""The host memory of the libraries in a process, in one that uses a GPU, and in a forked worker that loads batches."""
ACTIVATIONS_PER_HIDDEN_UNIT = 17
"""A layer keeps this many activations for each token and hidden unit (Korthikanti et al., 2022)."""

log = logging.getLogger(__name__)


class Usage(dict[str, float]):
    """Maps each use of some memory to its bytes."""

    @property
    def total(self) -> float:
        """The sum of the bytes."""
        return sum(self.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in self.items() if size)
        return f"{format_bytes(self.total)} ({parts})"


class ModelSize(NamedTuple):
    """Holds the sizes of a model's parameters."""

    num_trainable: int
    num_frozen: int
    frozen_bytes: int
    """The size of the frozen parameters, quantised or as they are stored."""
    stored_bytes: int
    """The size of all parameters in the dtype of the model's files."""
    largest: int
    """The number of elements in the largest parameter."""

    @classmethod
    def from_model(cls, net: PreTrainedModel) -> Self:
        """Counts the parameters of a model, which may be on the meta device."""
        sources = [(get_weight_source(weight), weight.requires_grad) for weight in net.parameters()]
        frozen = [source for source, trains in sources if not trains]
        return cls(
            num_trainable=sum(source.shape.numel() for source, trains in sources if trains),
            num_frozen=sum(source.shape.numel() for source in frozen),
            frozen_bytes=sum(source.nbytes for source in frozen),
            stored_bytes=sum(source.nbytes for source, _ in sources),
            largest=max(source.shape.numel() for source, _ in sources),
        )


@dataclass(frozen=True)
class TrainingNeeds:
    """Holds the peak memory of a training."""

    rank: Usage
    """The tensors on one rank's device."""
    gpu: Usage
    """All that one GPU holds. It is empty on a CPU."""
    node: Usage
    """The host memory of one node."""


class MemoryEstimator:
    """Rehearses one run under different layouts and micro-batch sizes, and remembers each result."""

    def __init__(self, workload: Workload, run: RunSettings, on_gpu: bool) -> None:
        self.workload, self.on_gpu = workload, on_gpu
        requested = run.training.precision
        self.precision: Precision = requested if requested != "auto" else "bf16" if on_gpu else "fp32"
        self.failure: str | None = None
        """Why the model cannot be rehearsed, once that has been tried. A formula then gives the activations."""
        self._itemsize = DTYPES[self.precision].itemsize
        self._sizes: dict[bool, ModelSize] = {}
        self._peaks: dict[object, float] = {}
        base = workload.builder.build(with_adapter=False).net
        self._config, self._base_size = base.config.get_text_config(), ModelSize.from_model(base)
        self._num_params = self._base_size.num_trainable + self._base_size.num_frozen
        self.tensor_read_bytes = 4 * self._base_size.largest
        """The host memory that reading the largest weight takes."""
        is_deferred = defer_weights(workload.builder.loader, workload.builder.task).meta_init
        self.preloaded_bytes = 0 if is_deferred else self._base_size.stored_bytes
        """The host memory for a plugin's task, which gets the whole model's weights when it builds the model."""

    def estimate_training(self, run: RunSettings, with_activations: bool = True) -> TrainingNeeds:
        """Returns the needs of the heaviest step. Without activations, it rehearses nothing and is a lower bound."""
        rank = self._count_states(run, run.parallel, self.on_gpu)
        if with_activations:
            rank["activations and buffers"] = max(map(partial(self._rehearse, run), self.workload.find_heaviest(run)))
        headroom = {"CUDA context and fragmentation": GPU_CONTEXT_BYTES + FRAGMENTATION * rank.total}
        return TrainingNeeds(rank, Usage(rank | headroom if self.on_gpu else {}), self._count_node(run, rank))

    def estimate_prediction(self, run: RunSettings) -> Usage:
        """Returns the `weights` of the exported model, and the `activations` of a full micro-batch in `predict`."""
        weights = 4 * self._num_params if self.precision == "fp32" else self._base_size.stored_bytes
        builder = self.workload.builder
        batching = run.batching
        if not (batching.packed and builder.task.learner(builder.head).predicts_packed):
            tokens = min(batching.micro_batch_tokens, PADDED_BATCHING.micro_batch_tokens)
            batching = batching.without_packing().model_copy(update={"micro_batch_tokens": tokens})
        merged = run.training.model_copy(update={"lora": None, "freeze": []})
        exported = run.model_copy(update={"batching": batching, "training": merged})
        batch = self.workload.fill(self.workload.find_heaviest(run)[-1], batching)
        activations = self._try(lambda: self._prepare(exported, ParallelSettings(), batch).predict())
        if activations is None:
            activations = self._approximate_activations(run.parallel, batch, num_layers=1)
        return Usage(weights=weights, activations=activations)

    def _get_size(self, run: RunSettings) -> ModelSize:
        if (quantized := _is_quantized(run)) not in self._sizes:
            self._sizes[quantized] = ModelSize.from_model(self.workload.build_model(run, ParallelSettings()).net)
        return self._sizes[quantized]

    def _count_states(self, run: RunSettings, parallel: ParallelSettings, on_gpu: bool) -> Usage:
        """Returns the bytes of a rank's weights, gradients and optimizer state, as `parallel` shards them."""
        size, parts = self._get_size(run), parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        weight, gradient, state = parallel.bytes_per_parameter(self._itemsize, on_gpu)
        stored = size.frozen_bytes / max(size.num_frozen, 1)
        if parallel.uses_autocast and self.precision == "fp32" and not _is_quantized(run):
            stored = 4
        frozen = size.num_frozen * parallel.bytes_per_parameter(self._itemsize, on_gpu, stored)[0]
        trainable = size.num_trainable / parts
        return Usage(
            weights=trainable * weight + frozen / parts, gradients=trainable * gradient, optimizer=trainable * state
        )

    def _rehearse(self, run: RunSettings, batch: MicroBatch) -> float:
        """Returns by how much the peak of a step exceeds the weights, gradients and optimizer state."""
        parallel = run.parallel.for_rehearsal()
        states = self._count_states(run, parallel, on_gpu=False)
        # Where the real layout keeps its gradients elsewhere, they must be there throughout, to be subtracted.
        real_gradients = self._count_states(run, run.parallel, self.on_gpu)["gradients"]
        accumulates = batch.accumulates or run.task.passes_per_batch > 1
        accumulates = accumulates or parallel.engine != run.parallel.engine or not real_gradients
        key = parallel.model_dump_json(), run.training.model_dump_json(), batch.lengths, accumulates
        if key not in self._peaks:
            peak = self._try(lambda: self._prepare(run, parallel, batch).train(parallel, run.training, accumulates))
            if peak is None:
                num_layers = getattr(self._config, "num_hidden_layers", 1)
                return self._approximate_activations(run.parallel, batch, num_layers)
            self._peaks[key] = peak
        return max(0, self._peaks[key] - states.total)

    def _prepare(self, run: RunSettings, parallel: ParallelSettings, batch: MicroBatch) -> Rehearsal:
        inputs = self.workload.collate(batch, run.batching.packed)
        return Rehearsal(partial(self.workload.build_model, run, parallel), inputs, self.precision, self.on_gpu)

    def _try(self, rehearse: Callable[[], float]) -> float | None:
        """Returns the rehearsal's result, or None if the model cannot run on fake tensors."""
        if not self.failure:
            try:
                return rehearse()
            except Exception as error:  # a model's code can raise anything
                log.debug("The rehearsal failed.", exc_info=True)
                self.failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        return None

    def _approximate_activations(self, parallel: ParallelSettings, batch: MicroBatch, num_layers: int) -> float:
        hidden_size, heads = getattr(self._config, "hidden_size", 0), getattr(self._config, "num_attention_heads", 0)
        attn_probs = heads * max(batch.lengths) if parallel.attention == "softmax" else 0
        per_layer = ACTIVATIONS_PER_HIDDEN_UNIT * hidden_size + attn_probs
        per_token = num_layers * hidden_size + per_layer if parallel.recompute else num_layers * per_layer
        return float(sum(batch.lengths) * per_token * self._itemsize / parallel.tensor_parallel_size)

    def _count_node(self, run: RunSettings, rank: Usage) -> Usage:
        """Returns a node's host memory at the worst of loading, training, saving and exporting."""
        parallel, size, builder = run.parallel, self._get_size(run), self.workload.builder
        ranks, stored_bytes = parallel.ranks_per_node, self._base_size.stored_bytes
        per_rank = (GPU_PROCESS_BYTES if self.on_gpu else PROCESS_BYTES) + run.batching.workers * WORKER_BYTES
        libraries = {"libraries and loader workers": PROCESS_BYTES + ranks * per_rank}
        is_drawn = builder.loader.random_init and self._num_params <= MAX_PARAMS_DRAWN_AT_ONCE  # and so is held whole
        adapters = 4 * size.num_trainable if run.training.lora else 0
        # DeepSpeed resumes from whole tensors, each of which torch reads into one buffer and copies into another.
        reading = self.tensor_read_bytes * (2 if parallel.engine == "deepspeed" else 1)
        loading = (stored_bytes if is_drawn else self.preloaded_bytes) + adapters + reading
        # A rank keeps a copy of its state in the host's memory until it is written. A CPU's does only if it fits.
        saving = 12 * size.num_trainable / parallel.world_size if self.on_gpu or parallel.engine == "deepspeed" else 0
        resident = self._count_states(run, parallel, on_gpu=False).total
        if self.on_gpu:
            resident -= self._count_states(run, parallel, on_gpu=True).total
        tensors = resident if self.on_gpu else rank.total
        transient = max(0, resident + max(loading, saving) - tensors)
        training = {"offloaded state" if self.on_gpu else "the ranks' tensors": ranks * tensors}
        file = min(stored_bytes, max(stored_bytes / NUM_SHARDS, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
        phases = training | {"loading and saving": ranks * transient}, {"export": file + 2 * self.tensor_read_bytes}
        return max((Usage(libraries | phase) for phase in phases), key=lambda usage: usage.total)


def _is_quantized(run: RunSettings) -> bool:
    return bool(run.training.lora and run.training.lora.quantize)
