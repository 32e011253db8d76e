"""Which fused kernels a training uses: those that it needs and that agree with their reference.

Nothing is timed: a resumed run must make the same choices, and so round as it did before.
"""

import logging
from collections.abc import Collection
from dataclasses import replace

import torch

from workflow_lib.core.errors import ShardlineError
from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.kernels.layer_norm import LayerNorm, layer_norm
from workflow_lib.kernels.operation import KernelOp, Workload
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.kernels.verification import KernelCheckResult, check_fused_kernel
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.engines.base import ParallelSettings

FUSABLE_OPS = (varlen_attention, scaled_softmax, layer_norm, log_partition, viterbi)
NUM_PROBE_TOKENS = 4096
_ATTENTION_DROPOUT_KEYS = ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop")

log = logging.getLogger(__name__)


def build_workload(model: TaskModel, device: torch.device, dtype: torch.dtype, max_seq_len: int) -> Workload:
    """A plugin's model may have no attention, or name its sizes otherwise."""
    config, causal = model.net.config, any(getattr(module, "is_causal", False) for module in model.modules())
    heads = getattr(config, "num_attention_heads", 1)
    width = heads * (getattr(config, "head_dim", None) or getattr(config, "hidden_size", 64 * heads) // heads)
    return Workload(device, dtype, NUM_PROBE_TOKENS, max_seq_len, width, heads, config.num_labels or 1, causal)


def select_fused_kernels(model: TaskModel, parallel: ParallelSettings, packed: bool, workload: Workload) -> list[str]:
    """The names of those to use. The log says why, of each that the run has a use for."""
    chosen, passed_over = [], dict[str, list[str]]()
    for operation in FUSABLE_OPS:
        wish = getattr(parallel.kernels, name := operation.name)
        idle = _unused_reason(operation, model, parallel, packed)
        if idle and wish != "fused":
            continue
        obstacle = (
            "the config says so" if wish == "reference" else idle or _unsupported_reason(operation, model, workload)
        )
        if operation is layer_norm and wish == "auto" and not obstacle:
            obstacle = "torch's own is fused already"
        in_fp32 = operation is layer_norm and parallel.uses_autocast  # which leaves norms and their inputs as they are
        tried = replace(workload, dtype=torch.float32) if in_fp32 else workload
        trial = KernelCheckResult(obstacle) if obstacle else check_fused_kernel(operation, tried)
        if wish == "fused" and trial.failure_reason:
            raise ShardlineError(f"parallel.kernels.{name} is `fused`, but {trial}. Set it to `auto`.")
        if not trial.failure_reason:
            chosen.append(name)
            log.info("The fused kernel runs for %s: %s.", name, trial)
        else:
            passed_over.setdefault(str(trial), []).append(name)
    for reason, names in passed_over.items():
        log.info("The PyTorch reference runs for %s, not a fused kernel: %s.", ", ".join(names), reason)
    if workload.device.type == "cuda":  # so that the trials count in no run's peak
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(workload.device)
    return chosen


def enable_fused_kernels(names: Collection[str], device: torch.device) -> None:
    for operation in FUSABLE_OPS:
        operation.fused_device = device if operation.name in names else None


def _unused_reason(operation: KernelOp, model: TaskModel, parallel: ParallelSettings, packed: bool) -> str | None:
    if operation in (varlen_attention, scaled_softmax):
        return parallel.kernel_unused_reason(operation.name, packed)
    if operation is layer_norm:
        has_one = any(isinstance(module, LayerNorm) for module in model.modules())
        return None if has_one else "the model has no layer norm with a bias"
    has_crf = any(operation in getattr(module, "operations", ()) for module in model.modules())
    return None if has_crf else "the model has no CRF"


def _unsupported_reason(operation: KernelOp, model: TaskModel, workload: Workload) -> str | None:
    if not is_cuda(workload.device):
        return "there is no GPU"
    if operation is not varlen_attention:
        return None
    if workload.dtype == torch.float32:
        return "it needs bf16 or fp16"
    if key := next((key for key in _ATTENTION_DROPOUT_KEYS if getattr(model.net.config, key, 0)), None):
        return f"it has no dropout, and the model's {key} is not 0"
    if hasattr(model.net.config, "v_head_dim"):
        return "it needs queries and values of one size, and this model has a size for each"
    is_biased = any(hasattr(module, "has_relative_attention_bias") for module in model.modules())
    return "it takes no position bias" if is_biased else None


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"
