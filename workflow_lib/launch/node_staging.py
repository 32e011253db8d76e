"""Which of a run's blocks a node needs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from workflow_lib.batching.placement import lanes_to_groups
from workflow_lib.staging.blocks import StagingManifest
from workflow_lib.staging.node import stage_blocks
from workflow_lib.training.attempts import LaunchSpec
from workflow_lib.training.store import RunStore


def stage_node_data(
    launch_spec: LaunchSpec, node_rank: int, host: str, on_block: Callable[[], None]
) -> AbstractContextManager[Path | None]:
    """Gives the folder of this node's copies, or None where the ranks are to read in place."""
    store, settings = RunStore(launch_spec.store), launch_spec.placement.staging
    groups = launch_spec.placement.topology.num_groups
    every_block = StagingManifest.read(store.staging_path).blocks
    is_mine = lanes_to_groups(store.plan.block_lanes, groups) == node_rank % groups
    blocks = [block for block, mine in zip(every_block, is_mine, strict=True) if mine]
    if settings.partition_by == "off":  # they are only checked, so the nodes share the work
        blocks = blocks[node_rank :: launch_spec.placement.parallel.nodes]
    folders, total = [reader.folder for reader in store.train_readers], sum(block.bytes for block in every_block)
    sensitive = [
        number
        for number, data in enumerate(store.train_readers)
        if data.cache.dataset in launch_spec.placement.sensitive
    ]
    return stage_blocks(blocks, folders, settings, host, total, on_block, sensitive)
