"""The `apply` stage: links the Parquet files of a dataset's parts into one folder, in the order of their records."""

import logging
from collections import Counter
from pathlib import Path

from workflow_lib.core.files import list_dir, remove_path
from workflow_lib.core.formatting import format_count
from workflow_lib.shards.pieces import sync_links
from workflow_lib.stages.jobs.applying import AppliedFiles, ApplyJob
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.stamps import stamp_path

log = logging.getLogger(__name__)


def apply(job: ApplyJob, context: JobContext) -> None:
    """Fills `applied/DATASET`, and deletes the answers of earlier models and of records that are gone."""
    run, links, records, counts = context.layout.run(job.run), dict[str, Path](), 0, Counter[str]()
    for split in job.splits:
        parts = {path: AppliedFiles.read(path) for path in (run.applied_part(*key) for key in split.part_keys())}
        files = [path.with_name(name) for path, part in parts.items() for name in part.files]
        links |= {f"{split.name}-{number:06d}.parquet": file for number, file in enumerate(files)}
        records += sum(part.records for part in parts.values())
        counts = sum((part.counts for part in parts.values()), counts)
    (folder := run.applied(job.dataset)).mkdir(parents=True, exist_ok=True)
    sync_links(folder, links, lambda name: name.endswith(".parquet"))
    lists = job.inputs(context.layout)
    current = {*links.values(), *lists, *map(stamp_path, lists)}
    for split_dir in list_dir(lists[0].parent.parent):
        for path in set(list_dir(split_dir)) - current:
            remove_path(path)
    AppliedFiles(files=list(links), records=records, counts=counts).write(run.applied_manifest(job.dataset))
    log.info("%s: the answers to %s are in %s.", job.run, format_count(records, "record"), folder)
    for issue, count in counts.items():
        log.warning("%s: %s: %s.", job.dataset, issue, f"{count:,}")
