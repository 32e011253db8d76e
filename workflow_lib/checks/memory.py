"""Estimates the memory that one rank needs for training. `shardline trial` measures the real figure."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.cluster import ClusterSettings
from workflow_lib.config.problems import ConfigProblem
from workflow_lib.config.schema import RunSettings
from workflow_lib.core.formatting import format_bytes
from workflow_lib.training.engines.base import ENGINES

ACTIVATIONS_PER_HIDDEN_UNIT = 17
"""A layer keeps this many activations for each token and hidden unit (Korthikanti et al., 2022)."""
DEFAULT_GPU_MEMORY_GB = 80
"""The memory that a GPU is assumed to have if `gpu_memory_gb` is not set."""


class ModelSize(NamedTuple):
    """Holds the dimensions of a model that its memory use depends on."""

    num_params: int
    num_trainable_params: int
    num_layers: int
    """The number of layers, of the encoder and the decoder together."""
    hidden_size: int
    num_heads: int = 0
    """The number of attention heads in a layer, or 0 if that is unknown."""

    @classmethod
    def from_model(cls, model: Any, config: dict[str, Any]) -> Self:
        """Counts a torch model's parameters, and takes the other dimensions from its Hugging Face `config`."""
        sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
        return cls.from_counts(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains), config)

    @classmethod
    def from_counts(cls, num_params: int, num_trainable_params: int, config: dict[str, Any]) -> Self:
        """Takes the dimensions from a Hugging Face `config`. One that the config does not have is 0."""

        def first(*keys: str) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

        layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
        layers += first("num_decoder_layers", "decoder_layers")
        heads = first("num_attention_heads", "n_head", "n_heads", "num_heads")
        return cls(num_params, num_trainable_params, layers, first("hidden_size", "n_embd", "d_model", "dim"), heads)


def estimate_memory(run: RunSettings, size: ModelSize, on_gpu: bool) -> dict[str, float]:
    """Returns one rank's bytes for `weights`, `gradients`, `optimizer` and `activations`, by those keys.

    It assumes that all samples have `cutoff_len` tokens. With `on_gpu`, only the GPU's memory is counted.
    """
    parallel, batching = run.parallel, run.batching
    itemsize = 4 if run.training.precision == "fp32" or (run.training.precision == "auto" and not on_gpu) else 2
    model_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    weight, gradient, state = parallel.bytes_per_parameter(itemsize, on_gpu)
    step_tokens = batching.global_batch_tokens or batching.global_batch_size * batching.cutoff_len
    size_limit = (batching.micro_batch_size or batching.micro_batch_tokens) * batching.cutoff_len
    tokens = max(batching.cutoff_len, min(step_tokens / parallel.dp_size, size_limit, batching.micro_batch_tokens))
    attn_probs = size.num_heads * batching.cutoff_len if parallel.attention == "softmax" else 0
    per_layer = ACTIVATIONS_PER_HIDDEN_UNIT * size.hidden_size + attn_probs
    per_token = size.num_layers * size.hidden_size + per_layer if parallel.recompute else size.num_layers * per_layer
    return {
        "weights": size.num_params * weight / model_ranks,
        "gradients": size.num_trainable_params * gradient / model_ranks,
        "optimizer": size.num_trainable_params * state / model_ranks,
        "activations": tokens * per_token * itemsize / parallel.tensor_parallel_size,
    }


def check_memory(name: str, run: RunSettings, cluster: ClusterSettings, size: ModelSize, report: CheckReport) -> None:
    """Adds the estimate for the run `name` to `report`, with a warning and a remedy if the run will not fit.

    It is never an error, since the figure is only an estimate.
    """
    allocation = cluster.gpu_allocation(run.resources, run.parallel)
    on_gpu, gpu_gb = allocation.gpus > 0, run.resources.with_defaults(cluster.gpu_jobs).gpu_memory_gb
    limit = 1e9 * ((gpu_gb or DEFAULT_GPU_MEMORY_GB) if on_gpu else allocation.memory_gb / run.parallel.ranks_per_node)
    where = "its share of `memory_gb`" if not on_gpu else "its GPU" if gpu_gb else "a GPU, with no `gpu_memory_gb` set"
    parts = estimate_memory(run, size, on_gpu)
    total, listed = sum(parts.values()), ", ".join(f"{part} {format_bytes(parts[part])}" for part in parts)
    summary = f"about {format_bytes(total)} a rank ({listed}), against {format_bytes(limit)} for {where}"
    report.evidence["memory"].append(f"{name}: {summary}")
    if total > limit and run.training.has_training_steps:
        savings = _iter_memory_savings(run)
        fixes = (fix for fix, changed in savings if sum(estimate_memory(changed, size, on_gpu).values()) <= limit)
        why = f"needs {summary}. {next(fixes, 'Use more ranks with `engine: fsdp2`, or LoRA')}."
        report.problems.append(ConfigProblem("memory", ("runs", name, "parallel"), why, severity="warning"))


def _iter_memory_savings(run: RunSettings) -> Iterator[tuple[str, RunSettings]]:
    """Yields advice that saves memory, with the settings that follow it. Each adds to the cheaper advice before it."""
    tokens = run.batching.micro_batch_tokens
    while (tokens := tokens // 2) >= run.batching.cutoff_len:
        run = run.model_copy(update={"batching": run.batching.model_copy(update={"micro_batch_tokens": tokens})})
        yield f"Set `micro_batch_tokens: {tokens}`", run
    changes = [f"`micro_batch_tokens: {run.batching.micro_batch_tokens}`"]
    if not run.parallel.recompute:
        run = run.model_copy(update={"parallel": run.parallel.model_copy(update={"recompute": ["*.{*}"]})})
        changes.append("`recompute: '*.{*}'`")
        yield f"Set {' and '.join(changes)}", run
    ranks, shared = run.parallel.world_size, run.parallel.model_dump(include={"recompute", "attention"})
    for count in (ranks * 2**doubling for doubling in range(8)):
        sharded = ENGINES.parse({"engine": "fsdp2", "ranks_per_node": count, **shared})
        advice = f"Set {', '.join(changes)} and `engine: fsdp2`, on {count} ranks"
        yield advice, run.model_copy(update={"parallel": sharded})
