"""Copies the blocks of training data that one node's ranks read onto that node's disk.

A block is a range of consecutive samples. Each is in one lane, a fixed partition of the data. Under `partition_by:
local`, a node stages (copies) only the lanes that its ranks train on.
"""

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
    """Returns a context that stages this node's blocks, and calls `on_block` as that work progresses.

    The context gives the folder of the copies, or None if the ranks are to read the data in place.
    """
    store, execution = RunStore(launch_spec.store), launch_spec.placement
    groups, readers = execution.topology.num_groups, store.train_readers
    all_blocks = StagingManifest.read(store.staging_path).blocks
    is_local = lanes_to_groups(store.plan.block_lanes, groups) == node_rank % groups
    blocks = [block for block, local in zip(all_blocks, is_local, strict=True) if local]
    if execution.staging.partition_by == "off":  # the blocks are only verified, so the nodes share that work
        blocks = blocks[node_rank :: execution.parallel.nodes]
    folders, total_bytes = [reader.folder for reader in readers], sum(block.bytes for block in all_blocks)
    sensitive = [index for index, reader in enumerate(readers) if reader.cache.dataset in execution.sensitive]
    return stage_blocks(blocks, folders, execution.staging, host, total_bytes, on_block, sensitive)
