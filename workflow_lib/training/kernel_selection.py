"""Selects the fused kernels that a training uses: those that its model needs and that agree with their reference.

Nothing is timed, since a resumed run must make the same choices, and so round as it did before.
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
from workflow_lib.kernels.rms_norm import rms_norm
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.kernels.swiglu import swiglu
from workflow_lib.kernels.verification import KernelCheckResult, check_fused_kernel
from workflow_lib.models.fusable_modules import FusableMLP, FusableRMSNorm
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.engines.base import ParallelSettings

FUSABLE_OPS = (varlen_attention, scaled_softmax, layer_norm, rms_norm, swiglu, log_partition, viterbi)
"""The operations that have both a fused kernel and a PyTorch reference."""
NUM_PROBE_TOKENS = 4096
"""The number of tokens in the example input on which a fused kernel is compared with its reference."""
_CALLERS = {
    layer_norm: (LayerNorm, "layer norm with a bias"),
    rms_norm: (FusableRMSNorm, "RMSNorm of a form that the kernel computes"),
    swiglu: (FusableMLP, "MLP of the form that the kernel computes"),
}
"""The class of the modules that call each of these operations, and its description."""

log = logging.getLogger(__name__)


def build_workload(model: TaskModel, device: torch.device, dtype: torch.dtype, max_seq_len: int) -> Workload:
    """Returns the sizes at which to check the kernels. Defaults stand in where a plugin's model config lacks one."""
    config = model.net.config.get_text_config()
    causal = any(getattr(module, "is_causal", False) for module in model.modules())
    has_window = 0 < (getattr(config, "sliding_window", None) or 0) < max_seq_len
    heads = getattr(config, "num_attention_heads", 1)
    width = heads * (getattr(config, "head_dim", None) or getattr(config, "hidden_size", 64 * heads) // heads)
    return Workload(
        device, dtype, NUM_PROBE_TOKENS, max_seq_len, width, heads, config.num_labels or 1, causal, has_window
    )


def select_fused_kernels(
    model: TaskModel, parallel: ParallelSettings, packed: bool, workload: Workload, *, compiled: bool = False
) -> list[str]:
    """Returns the names of the fused kernels to use, and logs each choice. Raises if a required kernel cannot run.

    It runs each candidate against its reference, and then on a GPU empties torch's cache and resets the peak memory.
    `compiled` says that the layers will be compiled, and `auto` then leaves norms and SwiGLU to the compiler.
    """
    selected, rejected_by_reason = [], dict[str, list[str]]()
    for op in FUSABLE_OPS:
        setting, unused = getattr(parallel.kernels, op.name), _unused_reason(op, model, parallel, packed)
        if unused and setting != "fused":
            continue
        reason = "the config says so" if setting == "reference" else unused or _unsupported_reason(op, model, workload)
        if op is layer_norm and setting == "auto" and not reason:
            reason = "torch's own is fused already"
        if op in _CALLERS and compiled and setting == "auto" and not reason:
            reason = "torch.compile fuses it with the rest of the layer"
        result = KernelCheckResult(reason) if reason else _check_every_use(op, model, parallel, workload)
        if not result.failure_reason:
            selected.append(op.name)
            log.info("The fused kernel runs for %s: %s.", op.name, result)
        elif setting == "fused":
            raise ShardlineError(f"parallel.kernels.{op.name} is `fused`, but {result}. Set it to `auto`.")
        else:
            rejected_by_reason.setdefault(str(result), []).append(op.name)
    for why, names in rejected_by_reason.items():
        log.info("The PyTorch reference runs for %s, not a fused kernel: %s.", ", ".join(names), why)
    if workload.device.type == "cuda":  # so that the checks do not count in the run's peak memory
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(workload.device)
    return selected


def enable_fused_kernels(names: Collection[str], device: torch.device) -> None:
    """Makes the named operations run their fused kernel on `device`, and all others their reference."""
    for op in FUSABLE_OPS:
        if op.name in names:
            op.enable(device)
        else:
            op.fused_device = None


def _check_every_use(op: KernelOp, model: TaskModel, parallel: ParallelSettings, work: Workload) -> KernelCheckResult:
    """Checks the kernel in each width, form and dtype in which the model calls it, and returns the worst result."""
    # Under autocast the residual stream is in fp32, but an RMSNorm after a projection gets half precision.
    norm_work = replace(work, dtype=torch.float32) if parallel.uses_autocast else work
    probes = [norm_work if op is layer_norm else work] if op not in (rms_norm, swiglu) else []
    for module in model.modules():
        if op is rms_norm and isinstance(module, FusableRMSNorm):
            width, (_, offset, casts_last) = len(module.weight), module.rms_norm_arguments
            for each in (work, norm_work):
                probes.append(replace(each, hidden_size=width, norm_offset=offset, norm_casts_last=casts_last))
        elif op is swiglu and isinstance(module, FusableMLP):
            width = module.gate_proj.out_features // parallel.tensor_parallel_size
            # Fewer rows, since the float64 copies of so wide an input would take gigabytes.
            probes.append(replace(work, hidden_size=width, num_tokens=max(1, work.num_tokens // 8)))
    results = [check_fused_kernel(op, probe) for probe in dict.fromkeys(probes)]
    return max(results, key=lambda result: (bool(result.failure_reason), result.relative_error))


def _unused_reason(op: KernelOp, model: TaskModel, parallel: ParallelSettings, packed: bool) -> str | None:
    """Returns why this run never calls the operation, or None if it does."""
    if op in (varlen_attention, scaled_softmax):
        return parallel.kernel_unused_reason(op.name, packed)
    if op in _CALLERS:
        caller, description = _CALLERS[op]
        has_caller = any(isinstance(module, caller) for module in model.modules())
        return None if has_caller else f"the model has no {description}"
    has_crf = any(op in getattr(module, "operations", ()) for module in model.modules())
    return None if has_crf else "the model has no CRF"


def _unsupported_reason(op: KernelOp, model: TaskModel, workload: Workload) -> str | None:
    """Returns why the fused kernel cannot serve this model on this device, or None if it can."""
    if not is_cuda(workload.device):
        return "there is no GPU"
    if op is not varlen_attention:
        return None
    if workload.dtype == torch.float32:
        return "it needs bf16 or fp16"
    config = model.net.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        return "it has no soft cap, and the model's attention has one"
    if any(hasattr(module, "sinks") for module in model.modules()):
        return "it has no attention sinks, and the model has them"
    if hasattr(config, "v_head_dim"):
        return "it needs queries and values of one size, and this model has a size for each"
    is_biased = any(hasattr(module, "has_relative_attention_bias") for module in model.modules())
    return "it takes no position bias" if is_biased else None


def is_cuda(device: torch.device) -> bool:
    """Returns whether the device is a GPU. Tests replace this function to try the selection on CPU."""
    return device.type == "cuda"
