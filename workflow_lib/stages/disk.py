"""For `analyze`: forecasts a run's bytes."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workflow_lib.batching.disk import DiskForecast
from workflow_lib.batching.placement import lane_group
from workflow_lib.batching.plan import Plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import Layout
from workflow_lib.models.files import weight_shapes
from workflow_lib.models.settings import WeightsReceipt
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.stages.jobs.runs import AnalyzeJob
from workflow_lib.staging.blocks import block_extents

FP32 = 4
WITH_ADAM = 3 * FP32


def forecast_disk(job: AnalyzeJob, layout: Layout, readers: Sequence[CacheReader], plan: Plan | None) -> DiskForecast:
    """The training splits come first among `readers`."""
    path = layout.weights(job.first_weights.slug)
    weights = WeightsReceipt.read(path)
    shapes = list(weight_shapes(path.parent, weights))
    if weights.is_config_alone:
        shapes += _shapes_from_config(path.parent, job)
    parameters = trained = sum(math.prod(shape) for _, shape in shapes)
    if job.lora_rank:
        trained = sum(job.lora_rank * sum(shape) for name, shape in shapes if len(shape) == 2 and "emb" not in name)
    linked = {name for reader in readers for chunk in reader.cache.chunks for name in (chunk.tar, chunk.corpus)}
    return DiskForecast(
        shards=sum(shard.bytes for reader in readers for shard in reader.cache.shards),
        tokens=sum((r.folder / name).stat().st_size for r in readers for name in r.cache.files.keys() - linked),
        base_weights=sum((path.parent / name).stat().st_size for name in weights.files),
        checkpoint=trained * WITH_ADAM,
        checkpoints=job.kept_checkpoints + 1 if plan else 0,
        model=parameters * FP32,
        per_node=_per_node(readers[: len(job.mixture.splits)], plan, job.step_rule.lanes) if plan else {},
    )


def _per_node(readers: Sequence[CacheReader], plan: Plan, lanes: int) -> dict[int, int]:
    sizes = [sum(extent.size for extent in extents) for _, extents in block_extents(readers, plan.block_bounds)]
    counts = sorted({*(2**power for power in range(lanes.bit_length())), lanes})
    return {nodes: int(np.bincount(lane_group(plan.block_lanes, nodes), sizes).max()) for nodes in counts}


def _shapes_from_config(folder: Path, job: AnalyzeJob) -> list[tuple[str, list[int]]]:
    import torch
    from transformers import AutoModel

    from workflow_lib.models.auto_config import load_config

    try:
        with torch.device("meta"):
            model = AutoModel.from_config(load_config(folder, **job.overrides))
    except Exception as error:  # a model's constructor can raise anything
        raise ShardlineError(f"The model cannot be built with its `overrides`: {error}") from None
    return [(name, list(weight.shape)) for name, weight in model.named_parameters()]
