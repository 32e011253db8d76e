"""Forecasts a run's disk usage, for the `analyze` stage.

The plan fixes the samples of every step. Staged data is what a node copies to its own disk, in blocks of samples. Each
block is in one lane, a fixed partition of the data.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workflow_lib.batching.disk import DiskUsageEstimate
from workflow_lib.batching.placement import lanes_to_groups
from workflow_lib.batching.plan import Plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.files import read_weight_shapes
from workflow_lib.models.settings import WeightsMetadata
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.stages.jobs.runs import AnalyzeJob
from workflow_lib.staging.blocks import iter_block_extents

FP32_BYTES = 4
CHECKPOINT_BYTES_PER_PARAM = 3 * FP32_BYTES
"""A checkpoint holds each trainable parameter and Adam's two moments."""


def forecast_disk_usage(
    job: AnalyzeJob, layout: ResultsLayout, readers: Sequence[CacheReader], plan: Plan | None
) -> DiskUsageEstimate:
    """Estimates the bytes of a run's shards, tokens, base weights, checkpoints, final model and staged data.

    `readers` has the training splits first, and then the held-out splits. `plan` is None if the run trains no step.
    """
    path = layout.weights_metadata(job.root_weights.slug)
    weights = WeightsMetadata.read(path)
    shapes = list(read_weight_shapes(path.parent, weights))
    if weights.is_config_only:
        shapes += _shapes_from_config(path.parent, job)
    num_params = num_trainable = sum(math.prod(shape) for _, shape in shapes)
    if job.lora_rank:
        num_trainable = job.lora_rank * sum(sum(dims) for name, dims in shapes if len(dims) == 2 and "emb" not in name)
    base_bytes = sum((path.parent / name).stat().st_size for name in weights.files)
    linked = {name for reader in readers for chunk in reader.cache.chunks for name in (chunk.tar, chunk.corpus)}
    return DiskUsageEstimate(
        shards=sum(shard.bytes for reader in readers for shard in reader.cache.shards),
        tokens=sum((r.folder / name).stat().st_size for r in readers for name in r.cache.files.keys() - linked),
        base_weights=base_bytes,
        checkpoint=num_trainable * CHECKPOINT_BYTES_PER_PARAM,
        # A timed save or an interruption can follow any step, so only the number of steps bounds the saves.
        checkpoints=min(job.num_kept_checkpoints + 1, plan.num_steps) if plan else 0,
        model=num_params * FP32_BYTES if weights.is_config_only else base_bytes,
        per_node=_staged_bytes_per_node(readers[: len(job.mixture.splits)], plan, job.step_rule.lanes) if plan else {},
    )


def _staged_bytes_per_node(readers: Sequence[CacheReader], plan: Plan, lanes: int) -> dict[int, int]:
    """Maps several node counts to the most bytes that one node copies with `partition_by: local`."""
    sizes = [sum(extent.size for extent in extents) for _, extents in iter_block_extents(readers, plan.block_bounds)]
    counts = sorted({*(2**power for power in range(lanes.bit_length())), lanes})
    return {nodes: int(np.bincount(lanes_to_groups(plan.block_lanes, nodes), sizes).max()) for nodes in counts}


def _shapes_from_config(folder: Path, job: AnalyzeJob) -> list[tuple[str, list[int]]]:
    """Returns the name and shape of each parameter, for a model that has no weight files."""
    import torch
    from transformers import AutoModel

    from workflow_lib.models.auto_config import load_config

    try:
        with torch.device("meta"):
            model = AutoModel.from_config(load_config(folder, **job.overrides))
    except Exception as error:  # a model's constructor can raise anything
        raise ShardlineError(f"The model cannot be built with its `overrides`: {error}") from None
    return [(name, list(weight.shape)) for name, weight in model.named_parameters()]
