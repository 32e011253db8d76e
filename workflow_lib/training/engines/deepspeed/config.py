"""Builds DeepSpeed's JSON config from the run's settings, and checks and merges in the user's own JSON."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.nested_dicts import flatten_dict, unflatten_dict
from workflow_lib.training.loss_scale import GROWTH_INTERVAL, INIT_SCALE
from workflow_lib.training.settings import Precision, TrainingSettings

if TYPE_CHECKING:
    from workflow_lib.training.engines.deepspeed import DeepSpeedSettings

FlatConfig = dict[str, Any]
"""A config whose keys are dotted paths, such as "zero_optimization.stage"."""

_MANAGED_BLOCKS = {
    "scheduler": "training.schedule",
    "optimizer": "the `training` block",
    "gradient_accumulation_steps": "batching.micro_batch_size",
    "managed_gradient_accumulation": "batching.micro_batch_size",
    "activation_checkpointing": "parallel.recompute",
    "tensor_parallel": "parallel.tensor_parallel_size",
    "torch_autocast": "training.precision",
    "amp": "training.precision",
}
"""The blocks of DeepSpeed's config whose job Shardline does itself, each with the setting to use instead."""


NUM_BUCKETS, MIN_BUCKET_SIZE = 20, 5 * 10**6
"""ZeRO-3's buckets shrink to the model's size over `NUM_BUCKETS`, but not below `MIN_BUCKET_SIZE` parameters."""
_ZERO3_DEFAULT_SIZES = {
    "reduce_bucket_size": 5 * 10**8,
    "stage3_prefetch_bucket_size": 5 * 10**7,
    "stage3_max_reuse_distance": 10**9,
}
"""DeepSpeed's defaults, in parameters. Under them, every rank would hold all of a model smaller than a billion."""


def find_user_config_conflicts(
    settings: DeepSpeedSettings, training: TrainingSettings, batching: BatchingSettings
) -> list[str]:
    """Returns a message for each value in the user's JSON that contradicts the run. As in transformers, "auto" fits."""
    optimizer_device = "cpu" if settings.offload_optimizer else "none"
    param_device = "cpu" if settings.offload_parameters else "none"
    fixed = {
        "zero_optimization.stage": ("parallel.zero_stage", settings.zero_stage),
        "zero_optimization.offload_optimizer.device": ("parallel.offload_optimizer", optimizer_device),
        "zero_optimization.offload_param.device": ("parallel.offload_parameters", param_device),
        "tensor_parallel.autotp_size": ("parallel.tensor_parallel_size", settings.tensor_parallel_size),
        "bf16.enabled": ("training.precision", training.precision == "bf16"),
        "fp16.enabled": ("training.precision", training.precision == "fp16"),
        "gradient_clipping": ("training.max_grad_norm", training.max_grad_norm or 0),
        "train_batch_size": ("batching.global_batch_size", batching.global_batch_size),
        "train_micro_batch_size_per_gpu": ("batching.micro_batch_size", batching.micro_batch_size),
        "optimizer.params.lr": ("training.learning_rate", training.learning_rate),
        "optimizer.params.betas": ("training.betas", list(training.betas)),
        "optimizer.params.eps": ("training.epsilon", training.epsilon),
        "optimizer.params.weight_decay": ("training.weight_decay", training.weight_decay),
    }
    problems = []
    for path, value in _explicit_values(settings.deepspeed_config).items():
        block, shown = path.partition(".")[0], json.dumps(value, default=str)
        if any(known.startswith(f"{path}.") for known in fixed):
            problems.append(f"{path} should be a block of settings, but is {shown}.")
        elif path in ("bf16.enabled", "fp16.enabled") and training.precision == "auto":
            if value or block == "bf16":
                problems.append(f'{path} would decide the precision. Set training.precision to match, or write "auto".')
        elif path in fixed:
            key, required = fixed[path]
            if value != required:
                problems.append(f"{path} is {shown}, but {key} makes it {json.dumps(required)}. Change one of them.")
        elif block in _MANAGED_BLOCKS and not (path == "optimizer.type" and value in ("AdamW", "Adam")):
            problems.append(f"{path} cannot be set here: remove it, and use {_MANAGED_BLOCKS[block]}.")
    return problems


def build_deepspeed_config(
    settings: DeepSpeedSettings, training: TrainingSettings, precision: Precision, on_gpu: bool, num_params: int
) -> dict[str, Any]:
    """Returns the config for `deepspeed.initialize`: defaults, then the user's JSON, then what the run requires."""
    zero = settings.zero_stage > 0
    required: FlatConfig = {
        # Micro-batches vary in size and number. The engine scales the loss itself, and ends each step.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": settings.pipeline_parallel_size > 1,
        # Without ZeRO, DeepSpeed reports no norm and clips a pipeline wrongly, so the engine clips.
        "gradient_clipping": (training.max_grad_norm or 0) if zero else 0,
        "zero_optimization.stage": settings.zero_stage,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16.enabled": zero and precision == "bf16",
        "fp16.enabled": precision == "fp16",
        "fp16.auto_cast": False,  # it would round the batch's targets and weights
    }
    defaults: FlatConfig = {
        "fp16.initial_scale_power": INIT_SCALE.bit_length() - 1,
        "fp16.loss_scale_window": GROWTH_INTERVAL,
        "fp16.hysteresis": 1,
    }
    if settings.zero_stage == 3:
        bucket = max(MIN_BUCKET_SIZE, num_params // NUM_BUCKETS)
        defaults |= {f"zero_optimization.{key}": min(bucket, size) for key, size in _ZERO3_DEFAULT_SIZES.items()}
    if not zero and precision == "bf16":  # DeepSpeed's own bf16 would keep no fp32 weights at stage 0
        required |= {"torch_autocast.enabled": True, "torch_autocast.dtype": "bfloat16"}
    for part, offloaded in (("optimizer", settings.offload_optimizer), ("param", settings.offload_parameters)):
        if offloaded:
            required[f"zero_optimization.offload_{part}.device"] = "cpu"
            defaults[f"zero_optimization.offload_{part}.pin_memory"] = on_gpu
    explicit = _explicit_values(settings.deepspeed_config)
    user = {path: value for path, value in explicit.items() if path.partition(".")[0] not in _MANAGED_BLOCKS}
    user.pop("train_batch_size", None)  # checked against the run's, but DeepSpeed counts in micro-batches of 1
    return unflatten_dict(defaults | user | required)


def _explicit_values(config: dict[str, Any]) -> FlatConfig:
    return {path: value for path, value in flatten_dict(config).items() if value != "auto"}
