"""Lists the blocks of each lane, with sizes and digests. The copy itself happens on the nodes, in `train`."""

import logging

from workflow_lib.core.files import copy_file
from workflow_lib.core.units import human_bytes, plural
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.runs import StageJob
from workflow_lib.staging.blocks import describe_blocks
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)


def stage(job: StageJob, context: Context) -> None:
    store = Store.of_run(context.layout, job.run)
    job.parallel.check_model(job.run, store.spec.architecture)
    for reader in store.data:
        reader.verify()
    manifest = describe_blocks(store.data, store.plan.block_bounds, store.plan.block_lanes)
    manifest.write(store.staging)
    copy_file(store.staging, context.layout.run(job.run).staging)
    size, lanes = (
        sum(block.bytes for block in manifest.blocks),
        len({block.lane for block in manifest.blocks}),
    )
    log.info("%s: %s to stage, in %s.", job.run, human_bytes(size), plural(lanes, "lane"))
