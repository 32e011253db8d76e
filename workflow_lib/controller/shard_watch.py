"""Notices shards whose bytes have changed since they were written."""

from workflow_lib.config.snapshot import DigestCache, Snapshot
from workflow_lib.controller.staleness import JobGraph
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import rebuild_advice


def check_shards(snapshot: Snapshot, graph: JobGraph, digests: DigestCache) -> None:
    """Only a tar that was touched is hashed."""
    layout = snapshot.layout
    for dataset, split in ((dataset, split) for dataset, splits in snapshot.raw.items() for split in splits):
        if graph.is_stale(graph.job("manifest", dataset=dataset, split=split)):
            continue  # it is being converted, or will be
        path, folder = layout.manifest(dataset, split), layout.shards(dataset, split)
        written = path.stat().st_mtime
        for shard in Manifest.read(path).shards:
            status = (tar := folder / shard.name).stat()
            touched = status.st_mtime if status.st_nlink > 1 else status.st_ctime  # a new hard link moves that
            if touched > written and digests.digest(tar) != shard.sha256:
                raise ShardlineError(f"The shard {tar} is damaged: its bytes have changed. {rebuild_advice(folder)}")
