"""An estimate of what a rank will hold. `shardline trial` measures it."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.cluster import ClusterSettings
from workflow_lib.config.problems import ConfigProblem
from workflow_lib.config.schema import RunSettings
from workflow_lib.core.formatting import format_bytes
from workflow_lib.training.engines.base import ENGINES

ACTIVATIONS_PER_HIDDEN_UNIT = 17
"""Values that a layer keeps for each token, in units of its width (Korthikanti et al., 2022)."""
DEFAULT_GPU_MEMORY_GB = 80


class ModelSize(NamedTuple):
    num_params: int
    num_trainable_params: int
    num_layers: int
    hidden_size: int
    num_heads: int = 0

    @classmethod
    def from_model(cls, model: Any, config: dict[str, Any]) -> Self:
        sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
        return cls.from_counts(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains), config)

    @classmethod
    def from_counts(cls, num_params: int, num_trainable_params: int, config: dict[str, Any]) -> Self:
        def first(*keys: str) -> int:
            return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

        layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
        layers += first("num_decoder_layers", "decoder_layers")
        heads = first("num_attention_heads", "n_head", "n_heads", "num_heads")
        return cls(num_params, num_trainable_params, layers, first("hidden_size", "n_embd", "d_model", "dim"), heads)


def estimate_memory(run: RunSettings, size: ModelSize, on_gpu: bool) -> dict[str, float]:
    """In bytes, were every sample as long as `cutoff_len`."""
    parallel, batching = run.parallel, run.batching
    value = 4 if run.training.precision == "fp32" or (run.training.precision == "auto" and not on_gpu) else 2
    splits = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    weight, gradient, state = parallel.bytes_per_parameter(value, on_gpu)
    share = (batching.global_batch_tokens or batching.global_batch_size * batching.cutoff_len) / parallel.dp_size
    by_count = (batching.micro_batch_size or batching.micro_batch_tokens) * batching.cutoff_len
    tokens = max(batching.cutoff_len, min(share, by_count, batching.micro_batch_tokens))
    chances = size.num_heads * batching.cutoff_len if parallel.attention == "softmax" else 0
    per_layer = ACTIVATIONS_PER_HIDDEN_UNIT * size.hidden_size + chances
    per_token = size.num_layers * size.hidden_size + per_layer if parallel.recompute else size.num_layers * per_layer
    return {
        "weights": size.num_params * weight / splits,
        "gradients": size.num_trainable_params * gradient / splits,
        "optimizer": size.num_trainable_params * state / splits,
        "activations": tokens * per_token * value / parallel.tensor_parallel_size,
    }


def check_memory(
    run_name: str, run: RunSettings, cluster: ClusterSettings, size: ModelSize, report: CheckReport
) -> None:
    """Only ever a warning, since it is an estimate."""
    allocation, gpu_gb = (
        cluster.gpu_allocation(run.resources, run.parallel),
        run.resources.with_defaults(cluster.gpu_jobs).gpu_memory_gb,
    )
    on_gpu = allocation.gpus > 0
    room = 1e9 * ((gpu_gb or DEFAULT_GPU_MEMORY_GB) if on_gpu else allocation.memory_gb / run.parallel.ranks_per_node)
    of = "its share of `memory_gb`" if not on_gpu else "its GPU" if gpu_gb else "a GPU, with no `gpu_memory_gb` set"
    parts = estimate_memory(run, size, on_gpu)
    total, listed = sum(parts.values()), ", ".join(f"{part} {format_bytes(bytes)}" for part, bytes in parts.items())
    said = f"about {format_bytes(total)} a rank ({listed}), against {format_bytes(room)} for {of}"
    report.evidence["memory"].append(f"{run_name}: {said}")
    if total > room and run.training.has_training_steps:
        fits = (
            advice
            for advice, other in _iter_memory_savings(run)
            if sum(estimate_memory(other, size, on_gpu).values()) <= room
        )
        fix = next(fits, "Use more ranks with `engine: fsdp2`, or LoRA")
        why = f"needs {said}. {fix}."
        report.problems.append(ConfigProblem("memory", ("runs", run_name, "parallel"), why, severity="warning"))


def _iter_memory_savings(run: RunSettings) -> Iterator[tuple[str, RunSettings]]:
    """The cheapest first. Each includes those before it."""
    tokens = run.batching.micro_batch_tokens
    while (tokens := tokens // 2) >= run.batching.cutoff_len:
        run = run.model_copy(update={"batching": run.batching.model_copy(update={"micro_batch_tokens": tokens})})
        yield f"Set `micro_batch_tokens: {tokens}`", run
    steps = [f"`micro_batch_tokens: {run.batching.micro_batch_tokens}`"]
    if not run.parallel.recompute:
        run = run.model_copy(update={"parallel": run.parallel.model_copy(update={"recompute": ["*.{*}"]})})
        steps.append("`recompute: '*.{*}'`")
        yield f"Set {' and '.join(steps)}", run
    ranks, kept = run.parallel.world_size, run.parallel.model_dump(include={"recompute", "attention"})
    for count in (ranks * 2**doubling for doubling in range(8)):
        sharded = ENGINES.parse({"engine": "fsdp2", "ranks_per_node": count, **kept})
        yield (
            f"Set {', '.join(steps)} and `engine: fsdp2`, on {count} ranks",
            run.model_copy(update={"parallel": sharded}),
        )
