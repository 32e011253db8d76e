"""Copies a node's share of the training data to the node's own disk, or verifies the data in place.

To copy it is called staging. The data is divided into blocks, which are ranges of consecutive samples.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workflow_lib.core.formatting import format_bytes, format_count
from workflow_lib.staging.blocks import Block, read_verified_block
from workflow_lib.staging.cache import InsufficientSpaceError, NodeCache, resolve_cache_root
from workflow_lib.staging.settings import StagingSettings

log = logging.getLogger(__name__)


@contextmanager
def stage_blocks(
    blocks: Sequence[Block],
    folders: Sequence[Path],
    settings: StagingSettings,
    host: str,
    total_bytes: int,
    on_block: Callable[[], None] = lambda: None,
    sensitive_datasets: Collection[int] = (),
) -> Iterator[Path | None]:
    """Copies `blocks` to the node's cache, and yields the folder of the copies, which stay until the context ends.

    If staging is off or the disk is too small, it verifies the blocks in `folders`, which has each dataset's token
    cache, and yields None. `on_block` is called as the work progresses. `host` and `total_bytes`, the size of all
    the run's blocks, are only logged. The copies whose `Block.dataset` is in `sensitive_datasets` are deleted on exit.
    """

    def read(block: Block) -> Iterator[bytes]:
        return read_verified_block(folders[block.dataset], block)

    with ExitStack() as stack:
        staged_dir = None
        if blocks and settings.partition_by != "off":
            cache = NodeCache(resolve_cache_root(settings), settings.max_gb and settings.max_gb * 1e9)
            try:
                stats = stack.enter_context(cache.lease(blocks, read, on_block, sensitive_datasets))
            except InsufficientSpaceError as error:
                log.warning("Node %s reads the data in place: %s. Set staging.dir to a larger disk.", host, error)
            else:
                staged_dir = cache.blocks_dir
                if stats.num_damaged:
                    damaged = format_count(stats.num_damaged, "damaged staged file")
                    log.warning("Node %s copied %s again.", host, damaged)
                sizes = map(format_bytes, (stats.copied_bytes, stats.reused_bytes, total_bytes))
                log.info("Node %s staged to %s: copied %s and reused %s, of the run's %s.", host, staged_dir, *sizes)
        for block in () if staged_dir else blocks:
            for _ in read(block):
                on_block()
        yield staged_dir
