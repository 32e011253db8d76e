"""Gets a node's share of the data onto its own disk, or checks it where it lies."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workflow_lib.core.units import human_bytes, plural
from workflow_lib.staging.blocks import Block, read_verified
from workflow_lib.staging.cache import NodeCache, NoRoom, cache_root
from workflow_lib.staging.settings import StagingSettings

log = logging.getLogger(__name__)


@contextmanager
def staged_blocks(
    blocks: Sequence[Block],
    folders: Sequence[Path],
    settings: StagingSettings,
    host: str,
    of_bytes: int,
    on_block: Callable[[], None] = lambda: None,
    sensitive: Collection[int] = (),
) -> Iterator[Path | None]:
    """The folder of the copies, or None where the blocks are to be read from `folders`, one for each dataset."""

    def read(block: Block) -> Iterator[bytes]:
        return read_verified(folders[block.dataset], block)

    with ExitStack() as stack:
        staged = None
        if blocks and settings.partition_by != "off":
            cache = NodeCache(cache_root(settings), settings.max_gb and settings.max_gb * 1e9)
            try:
                report = stack.enter_context(cache.hold(blocks, read, on_block, sensitive))
            except NoRoom as error:
                log.warning("Node %s reads the data in place: %s. Set staging.dir to a larger disk.", host, error)
            else:
                staged = cache.blocks
                if report.damaged:
                    log.warning("Node %s copied %s again.", host, plural(report.damaged, "damaged staged file"))
                sizes = map(human_bytes, (report.copied, report.reused, of_bytes))
                log.info("Node %s staged to %s: copied %s and reused %s, of the run's %s.", host, staged, *sizes)
        for block in () if staged else blocks:
            for _ in read(block):
                on_block()
        yield staged
