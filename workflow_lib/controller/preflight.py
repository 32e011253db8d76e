"""Checks existing results, so that a workflow with a problem stops before any job starts.

A shard is a tar file of converted records. A run's store is the folder that keeps its training's checkpoints.
"""

from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.staleness import JobGraph
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.settings import WeightsMetadata
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import format_rebuild_hint
from workflow_lib.training.store import RunStore


def check_results(snapshot: ConfigSnapshot, graph: JobGraph, digests: DigestCache) -> None:
    """Raises a `ShardlineError` for a damaged shard, or for parallel sizes that do not fit a fetched model."""
    _check_shards(snapshot, graph, digests)
    _check_parallel_sizes(snapshot)


def _check_shards(snapshot: ConfigSnapshot, graph: JobGraph, digests: DigestCache) -> None:
    """Compares shards with their manifests' digests. Only a tar that changed after its manifest is hashed."""
    layout = snapshot.layout
    for dataset, split in ((dataset, split) for dataset, splits in snapshot.raw.items() for split in splits):
        if graph.is_stale(graph.get_job("manifest", dataset=dataset, split=split)):
            continue  # the split is being converted, or will be
        path, folder = layout.manifest(dataset, split), layout.shards_dir(dataset, split)
        written = path.stat().st_mtime
        for shard in Manifest.read(path).shards:
            tar = folder / shard.name
            status = tar.stat()
            touched = status.st_mtime if status.st_nlink > 1 else status.st_ctime  # a new hard link changes ctime
            if touched > written and digests.digest(tar) != shard.sha256:
                hint = format_rebuild_hint(folder)
                raise ShardlineError(f"The shard {tar} is damaged: its bytes have changed. {hint}")


def check_stores(snapshot: ConfigSnapshot) -> None:
    """Raises `ShardlineError` if a run has a `model` folder, but the store that its plan names is gone.

    The model is then the only copy of the training's result, and rerunning `train` would delete it.
    """
    for run in snapshot.config.runs:
        if snapshot.layout.run(run).model.exists() and RunStore.for_run_if_planned(snapshot.layout, run):
            RunStore.for_run(snapshot.layout, run)


def _check_parallel_sizes(snapshot: ConfigSnapshot) -> None:
    """Checks each run's parallel sizes against its model, if the model has been fetched.

    The `stage` rule checks a new run. A changed `parallel` block does not rerun it, so it is checked here too.
    """
    for name, run in snapshot.config.runs.items():
        if (metadata := snapshot.layout.weights_metadata(snapshot.config.weights_source(name).slug)).exists():
            run.parallel.check_model_config(name, WeightsMetadata.read(metadata).config | run.model.overrides)
