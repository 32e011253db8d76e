"""Which of a run's blocks a node needs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from workflow_lib.batching.placement import lane_group
from workflow_lib.staging.blocks import StagingManifest
from workflow_lib.staging.node import staged_blocks
from workflow_lib.training.attempts import Orders
from workflow_lib.training.store import Store


def staged_data(
    orders: Orders, node: int, host: str, on_block: Callable[[], None]
) -> AbstractContextManager[Path | None]:
    """Gives the folder of this node's copies, or None where the ranks are to read in place."""
    store, settings = Store(orders.store), orders.placement.staging
    groups = orders.placement.topology.groups
    every_block = StagingManifest.read(store.staging).blocks
    is_mine = lane_group(store.plan.block_lanes, groups) == node % groups
    blocks = [block for block, mine in zip(every_block, is_mine, strict=True) if mine]
    if settings.partition_by == "off":  # they are only checked, so the nodes share the work
        blocks = blocks[node :: orders.placement.parallel.nodes]
    folders, total = [reader.folder for reader in store.data], sum(block.bytes for block in every_block)
    sensitive = [number for number, data in enumerate(store.data) if data.cache.dataset in orders.placement.sensitive]
    return staged_blocks(blocks, folders, settings, host, total, on_block, sensitive)
