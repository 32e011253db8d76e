"""Decides whether a training compiles its layers with torch.compile, and for which sizes of packed row.

Nothing is timed, since a resumed run must decide as it did before, and so round as it did before.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workflow_lib.batching.row_sizes import RowSizes, survey_rows
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_duration
from workflow_lib.models.compilation import try_compiler
from workflow_lib.models.modules import find_layer_list
from workflow_lib.training.attempts import ExecutionConfig
from workflow_lib.training.flops import FlopsEstimator
from workflow_lib.training.store import RunStore

SECONDS_PER_GRAPH = 20
"""The time that is allowed for compiling one layer for one size of row. An H100's host with 16 cores takes 5 s."""
AUTO_DEVICES = ("cuda",)
"""Where `auto` compiles. On a CPU, compiled steps were measured to be no faster."""
ASSUMED_SAVING = 0.15
"""The share of a step's time that `auto` expects compiling to save."""
ASSUMED_MFU = 0.4
"""The share of a device's peak rate at which `auto` expects an uncompiled run to compute."""
ASSUMED_PEAK_FLOPS = 1e14
"""The peak rate that `auto` assumes of a GPU that is not known."""
LAUNCH_SECONDS_PER_LAYER = 1e-3
"""The least time that the host takes to queue a layer's forward and backward pass, however small the micro-batch."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompileDecision:
    """Says whether the layers are compiled, and for which shapes."""

    enabled: bool = False
    row_sizes: RowSizes | None = None
    """The sizes that packed rows are padded to. With None, any graphs are compiled for dynamic shapes."""


def decide_compilation(
    store: RunStore, execution: ExecutionConfig, net: Any, device: torch.device, peak_flops: float | None
) -> CompileDecision:
    """Follows `training.compile`, and logs the decision. `peak_flops` is the device's peak rate, if known."""
    if execution.compile is False:
        return CompileDecision()
    is_auto, varying = execution.compile == "auto", _explain_varying_shapes(store, execution, net)
    if is_auto and (reason := _explain_no_auto(store, execution, device) or varying):
        log.info("The layers are not compiled, since %s.", reason)
        return CompileDecision()
    row_sizes = None
    if not varying:
        steps = survey_rows(store.plan, store.spec.parent_step + 1, execution.topology, execution.batching)
        rows = [lengths.tolist() for step in steps for lengths in step]
        row_sizes = RowSizes.fit(list(map(sum, rows)), store.spec.longest)
        rows_per_rank = (
            len(rows) / len(steps) * (store.spec.steps - store.spec.parent_step) / execution.parallel.dp_size
        )
        seconds = rows_per_rank * _estimate_row_seconds(rows, net, peak_flops or ASSUMED_PEAK_FLOPS, execution)
        saving = seconds * (ASSUMED_SAVING - row_sizes.padding)
        if is_auto and saving < SECONDS_PER_GRAPH * len(row_sizes.sizes):
            log.info(
                "The layers are not compiled, since about %s of steps would not repay it.", format_duration(seconds)
            )
            return CompileDecision()
    if failure := try_compiler(device):
        if not is_auto:
            raise ShardlineError(f"training.compile is true, but torch.compile fails here: {failure} Set it to false.")
        log.warning("The layers are not compiled, which would be faster, since torch.compile fails here: %s", failure)
        return CompileDecision()
    if row_sizes:
        sizes, padding = ", ".join(map(str, row_sizes.sizes)), 100 * row_sizes.padding
        log.info("The layers are compiled for rows of %s tokens, which adds %.1f%% of padding.", sizes, padding)
    else:
        log.info("The layers are compiled for dynamic shapes, since %s.", varying)
    return CompileDecision(True, row_sizes)


def _explain_varying_shapes(store: RunStore, execution: ExecutionConfig, net: Any) -> str | None:
    """Returns why the run's rows cannot be padded to fixed sizes, or None if they can."""
    if not execution.batching.packed:
        return "the micro-batches are not packed"
    if net.config.is_encoder_decoder:
        return "the model has an encoder and a decoder"
    if getattr(net.config.get_text_config(), "num_experts_per_tok", None):
        return "the model is a mixture of experts"
    return "the task is a plugin's" if store.spec.plugin_code else None


def _explain_no_auto(store: RunStore, execution: ExecutionConfig, device: torch.device) -> str | None:
    """Returns why only `training.compile: true` compiles this run, or None."""
    if device.type not in AUTO_DEVICES:
        return "there is no GPU"
    if execution.parallel.engine not in ("ddp", "fsdp2"):
        return f"the engine is {execution.parallel.engine}"
    if execution.parallel.attention == "softmax" or "fused" in dict(execution.parallel.kernels).values():
        return "the config chooses kernels of its own"
    return "the weights are quantised" if (lora := store.spec.training.lora) and lora.quantize else None


def _estimate_row_seconds(
    rows: list[list[int]], net: nn.Module, peak_flops: float, execution: ExecutionConfig
) -> float:
    """Returns the mean time of a forward and a backward pass on a row, given the lengths of each row's samples."""
    flops = sum(map(FlopsEstimator.from_model(net).count, rows)) / len(rows) / execution.parallel.tensor_parallel_size
    return max(flops / (ASSUMED_MFU * peak_flops), LAUNCH_SECONDS_PER_LAYER * len(find_layer_list(net)[1]))
