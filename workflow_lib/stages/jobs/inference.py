"""Defines what the jobs that run a trained model share: `predict` and `apply_part`."""

from typing import Any

from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.config.cluster import Allocation, MemoryRequest
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.inference.settings import InferencePrecision
from workflow_lib.stages.jobs.base import Job, JobContext, no_rerun_field
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.tasks.base import AnyTask


class InferenceJob(Job):
    """Runs a run's final model over a split, as a single rank."""

    run: str
    split: DatasetSplit
    task: AnyTask
    precision: InferencePrecision | None
    batching: BatchingSettings = no_rerun_field()
    """Says whether samples are packed, and how large a micro-batch is."""
    device: str = no_rerun_field()
    """The run's `parallel.device`: `auto`, `cuda` or `cpu`."""
    allocation: Allocation = no_rerun_field()
    """The CPUs, GPUs and memory that the job gets on a cluster."""

    @staticmethod
    def _get_shared_fields(snapshot: ConfigSnapshot, run: str, dataset: str, split: str) -> dict[str, Any]:
        """Returns the fields of this class, with the run's resources reduced to those of one rank."""
        settings, cluster = snapshot.config.runs[run], snapshot.config.cluster
        request = MemoryRequest.read_if_checked(snapshot.layout.run(run).model_check_marker)
        return {
            "run": run,
            "split": DatasetSplit.from_snapshot(snapshot, dataset, split),
            "task": settings.task,
            "precision": settings.inference.precision,
            "batching": settings.batching,
            "device": settings.parallel.device,
            "allocation": cluster.gpu_allocation(settings.resources, settings.parallel, request, one_rank=True),
        }

    def expects_gpu(self, context: JobContext) -> bool:
        """Returns whether SLURM was asked for a GPU, so that finding none is an error."""
        return context.on_cluster and self.allocation.gpus > 0

    def get_num_cpus(self, context: JobContext) -> int:
        """Returns how many cores the job may use."""
        return self.allocation.cpus if context.on_cluster else context.num_cpus

    def get_host_bytes(self, context: JobContext) -> float | None:
        """Returns the job's memory on a cluster, and else None."""
        return self.allocation.memory_gb * 1e9 if context.on_cluster else None
