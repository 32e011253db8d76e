"""Notices files that were purged or changed behind the receipts that Snakemake watches."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from workflow_lib.config.snapshot import DigestCache, Snapshot
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import children
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import index_path, rebuild_advice
from workflow_lib.stages.jobs.data import Encoding, Split


def forget_purged(snapshot: Snapshot) -> None:
    """Removes each receipt whose files are gone, so that Snakemake makes them again."""
    layout = snapshot.layout
    for split in _splits(snapshot):
        folder, parts = split.shards(layout), _parts(snapshot, split)
        purged = [part for part in parts if part.exists() and _lacks(folder, _shard_files(part))]
        if manifest_is_false := split.manifest(layout).exists() and _lacks(
            folder, _shard_files(split.manifest(layout))
        ):
            purged.append(split.manifest(layout))
        for receipt in purged:
            receipt.unlink(missing_ok=True)
        if manifest_is_false:
            console.print(f"Shards in {folder} are gone. They will be rebuilt, with no retraining.", style="yellow")
    for receipt in filter(Path.exists, set(_receipts(snapshot))):
        content = json.loads(receipt.read_bytes())
        if _lacks(receipt.parent, (name for part in content.get("chunks", [content]) for name in part["files"])):
            receipt.unlink(missing_ok=True)


def check_shards(snapshot: Snapshot, digests: DigestCache) -> None:
    """Only a tar that was touched is hashed."""
    for split in _splits(snapshot):
        path, folder, parts = split.manifest(snapshot.layout), split.shards(snapshot.layout), _parts(snapshot, split)
        if not all(file.exists() for file in (path, *parts)):
            continue  # it is being converted, or will be
        written = path.stat().st_mtime
        if any(part.stat().st_mtime > written for part in parts):
            continue
        for shard in Manifest.read(path).shards:
            status = (tar := folder / shard.name).stat()
            touched = status.st_mtime if status.st_nlink > 1 else status.st_ctime  # a new hard link moves that
            if touched > written and digests.digest(tar) != shard.sha256:
                raise ShardlineError(f"The shard {tar} is damaged: its bytes have changed. {rebuild_advice(folder)}")


def _splits(snapshot: Snapshot, datasets: Iterable[str] | None = None) -> Iterator[Split]:
    for dataset in snapshot.config.datasets if datasets is None else datasets:
        yield from (Split.of(snapshot, dataset, split) for split in snapshot.config.datasets[dataset].sources)


def _parts(snapshot: Snapshot, split: Split) -> list[Path]:
    return [snapshot.layout.converted_part(split.dataset, split.name, part) for part in range(split.parts)]


def _receipts(snapshot: Snapshot) -> Iterator[Path]:
    """Of token caches and models."""
    config, layout = snapshot.config, snapshot.layout
    for name, run in config.runs.items():
        encoding = Encoding.of(config, name)
        yield from (layout.weights(config.weights_source(name).slug), layout.tokenizer(encoding.tokenizer.slug))
        yield from (
            part for split in _splits(snapshot, run.data.all_datasets) for part in encoding.parts(layout, split)
        )


def _shard_files(receipt: Path) -> Iterator[str]:
    for shard in Manifest.read(receipt).shards:
        yield from (shard.name, index_path(Path(shard.name)).name)


def _lacks(folder: Path, names: Iterable[str]) -> bool:
    """One listing, since a parallel filesystem is slow to answer for each file."""
    present = {path.name for path in children(folder)}
    return any(name not in present and not (folder / name).exists() for name in names)
