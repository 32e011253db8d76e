"""Gets a node's share of the data onto its own disk, or checks it where it lies."""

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
    """The folder of the copies, or None where the blocks are to be read from `folders`, one for each dataset."""

    def read(block: Block) -> Iterator[bytes]:
        return read_verified_block(folders[block.dataset], block)

    with ExitStack() as stack:
        staged = None
        if blocks and settings.partition_by != "off":
            cache = NodeCache(resolve_cache_root(settings), settings.max_gb and settings.max_gb * 1e9)
            try:
                report = stack.enter_context(cache.lease(blocks, read, on_block, sensitive_datasets))
            except InsufficientSpaceError as error:
                log.warning("Node %s reads the data in place: %s. Set staging.dir to a larger disk.", host, error)
            else:
                staged = cache.blocks_dir
                if report.num_damaged:
                    log.warning(
                        "Node %s copied %s again.", host, format_count(report.num_damaged, "damaged staged file")
                    )
                sizes = map(format_bytes, (report.copied_bytes, report.reused_bytes, total_bytes))
                log.info("Node %s staged to %s: copied %s and reused %s, of the run's %s.", host, staged, *sizes)
        for block in () if staged else blocks:
            for _ in read(block):
                on_block()
        yield staged
