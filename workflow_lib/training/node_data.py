"""Gets a node's share of the data onto its own disk, or checks it where it lies."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workflow_lib.batching.placement import lane_group
from workflow_lib.core.units import human_bytes, plural
from workflow_lib.staging.blocks import Block, StagingManifest, read_verified
from workflow_lib.staging.cache import NodeCache, NoRoom, cache_root
from workflow_lib.training.attempts import Orders
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)


@contextmanager
def staged_data(orders: Orders, node: int, host: str, on_block: Callable[[], None]) -> Iterator[Path | None]:
    """The folder of this node's copies, or None where the ranks are to read in place."""
    store, settings = Store(orders.store), orders.placement.staging
    groups = orders.placement.topology.groups
    every_block = StagingManifest.read(store.staging).blocks
    is_mine = lane_group(store.plan.block_lanes, groups) == node % groups
    blocks = [block for block, mine in zip(every_block, is_mine, strict=True) if mine]

    def read(block: Block) -> bytes:
        return read_verified(store.data[block.dataset].folder, block)

    with ExitStack() as stack:
        staged = None
        if settings.partition_by == "off":
            blocks = blocks[node :: orders.placement.parallel.nodes]
        elif blocks:
            cache = NodeCache(cache_root(settings), settings.max_gb and settings.max_gb * 1e9)
            try:
                report = stack.enter_context(cache.hold(blocks, read, on_block))
            except NoRoom as error:
                log.warning("Node %s reads the data in place: %s. Set staging.dir to a larger disk.", host, error)
            else:
                staged = cache.blocks
                if report.damaged:
                    log.warning("Node %s copied %s again.", host, plural(report.damaged, "damaged staged file"))
                sizes = map(human_bytes, (report.copied, report.reused, sum(block.bytes for block in every_block)))
                log.info("Node %s staged to %s: copied %s and reused %s, of the run's %s.", host, staged, *sizes)
        if not staged:
            for block in blocks:
                read(block)
                on_block()
        yield staged
