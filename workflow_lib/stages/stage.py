"""The `stage` stage: lists the blocks of training data for the nodes, which copy them only when `train` starts.

A block is a range of consecutive samples, which a node stages (copies to its own disk) as one file. Its lane is the
fixed partition of the data that it is in.
"""

import logging

from workflow_lib.core.files import copy_file
from workflow_lib.core.formatting import format_bytes, format_count
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.runs import StageJob
from workflow_lib.staging.blocks import build_staging_manifest
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def stage(job: StageJob, context: JobContext) -> None:
    """Verifies the token caches, and writes the staging manifest with each block's lane, size and digest.

    Raises if a cache is damaged, or if the parallel sizes do not fit the model's config.
    """
    store = RunStore.for_run(context.layout, job.run)
    job.parallel.check_model_config(job.run, store.spec.hf_config)
    for reader in store.train_readers:
        reader.verify()
    manifest = build_staging_manifest(store.train_readers, store.plan.block_bounds, store.plan.block_lanes)
    manifest.write(store.staging_path)
    copy_file(store.staging_path, context.layout.run(job.run).staging_manifest)
    size, lanes = sum(block.bytes for block in manifest.blocks), len({block.lane for block in manifest.blocks})
    log.info("%s: %s to stage, in %s.", job.run, format_bytes(size), format_count(lanes, "lane"))
