"""Notices shards that were changed or removed after they were validated."""

from workflow_lib.config.snapshot import DigestCache, Snapshot
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import rebuild_advice


def check_shards(snapshot: Snapshot, digests: DigestCache) -> None:
    """Tars are not declared outputs, so Snakemake cannot see this. Only a tar that was touched is hashed."""
    layout = snapshot.layout
    for dataset, settings in snapshot.config.datasets.items():
        for split in settings.sources:
            path, folder = layout.manifest(dataset, split), layout.shards(dataset, split)
            parts = [layout.converted_part(dataset, split, part) for part in range(settings.parts)]
            if not all(file.exists() for file in (path, *parts)):
                continue  # it is being converted, or will be
            written = path.stat().st_mtime
            if any(part.stat().st_mtime > written for part in parts):
                continue
            for shard in Manifest.read(path).shards:
                tar = folder / shard.name
                if not tar.exists():
                    raise ShardlineError(f"The shard {tar} is missing. {rebuild_advice(folder)}")
                status = tar.stat()
                touched = status.st_mtime if status.st_nlink > 1 else status.st_ctime  # a new hard link moves that
                if touched > written and digests.digest(tar) != shard.sha256:
                    raise ShardlineError(
                        f"The shard {tar} is damaged: its bytes have changed. {rebuild_advice(folder)}"
                    )
