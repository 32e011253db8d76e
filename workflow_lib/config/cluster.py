"""Defines the settings that describe a SLURM cluster, and computes each job's allocation from them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from workflow_lib.core.settings import Settings, VersionedModel
from workflow_lib.core.slurm import parse_duration
from workflow_lib.training.engines.base import ParallelSettings

_MINUTES_PER_UNIT = {"m": 1, "min": 1, "h": 60, "d": 24 * 60}


def _parse_minutes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(min|m|h|d)", value):
        return math.ceil(float(match[1]) * _MINUTES_PER_UNIT[match[2]])
    if re.fullmatch(r"(\d+-)?\d+:\d\d:\d\d", value):
        return math.ceil(parse_duration(value) / 60)
    raise ValueError("give a time such as 90m, 12h, 2d or 1-12:00:00")


Minutes = Annotated[PositiveInt, BeforeValidator(_parse_minutes)]
"""Defines the type of a time limit, which may be written as `90m`, `12h`, `2d`, `1-12:00:00` or a number of minutes."""


def _validate_gpu_type(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.]+", name):
        raise ValueError("Snakemake takes only letters, digits, `_` and `.` here. Use `constraint` or `partition`")
    return name


class CpuResources(Settings):
    """Sets what each CPU job asks SLURM for."""

    time: Minutes = 120
    """The time limit: `90m`, `12h`, `2d`, `1-12:00:00`, or a number of minutes."""
    memory_gb: PositiveFloat = 4
    """The memory for each job."""
    qos: str | None = None
    """SLURM's quality of service."""


class GpuResources(Settings):
    """Sets what a run's GPU jobs ask SLURM for. An unset field comes from the cluster's `gpu_jobs`."""

    time: Minutes | None = None
    """The time limit of one attempt, by default 4h. A longer training is resubmitted."""
    memory_gb: PositiveFloat | None = None
    """The host memory for each node. By default what the rehearsal in `check_model` finds, with a margin."""
    cpus_per_rank: PositiveInt | None = None
    """The CPU cores for each rank, by default 4."""
    gpus_per_node: NonNegativeInt | None = None
    """The GPUs on each node: by default one for each rank, or none with `device: cpu`. Set 0 without GPUs."""
    gpu_type: Annotated[str, AfterValidator(_validate_gpu_type)] | None = None
    """The type of GPU, as in `--gres=gpu:TYPE:N`."""
    gpu_memory_gb: PositiveFloat | None = None
    """The memory of one GPU, by default 80. A run that needs more is refused before it is queued."""
    constraint: str | None = None
    """The features that nodes must have, as in `--constraint`."""
    partition: str | None = None
    """The partition to use instead of the cluster's `gpu_partition` or `cpu_partition`."""
    qos: str | None = None
    """SLURM's quality of service."""

    def with_defaults(self, defaults: Self) -> Self:
        """Returns these resources, with each unset field taken from `defaults`."""
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


class MemoryRequest(VersionedModel):
    """Holds what the `check_model` stage found that a run's jobs should ask for. None means that it is not known."""

    train_gb: int | None = None
    """The host memory for each node of a training or a trial."""
    predict_gb: int | None = None
    predict_gpus: int = 1
    """How many of one node's GPUs hold the model's weights in `predict`."""
    local_host: str | None = None
    """The machine that the run was checked for, or None if it was checked for a SLURM job."""
    local_problem: str | None = None
    """Why the run cannot train on that machine, or None if it can."""

    @classmethod
    def read_if_checked(cls, path: Path) -> Self | None:
        """Reads the output of `check_model`. Returns None if there is none yet, or if it holds no figures."""
        return cls.read(path) if path.exists() and path.stat().st_size else None


@dataclass(frozen=True)
class Allocation:
    """Holds what one job asks SLURM for. CPUs, memory and GPUs are for each node. None leaves it to SLURM."""

    minutes: int
    """The job's time limit."""
    memory_gb: float
    account: str | None
    partition: str | None
    qos: str | None
    nodes: int = 1
    cpus: int = 1
    gpus: int = 0
    gpu_type: str | None = None
    constraint: str | None = None


class ClusterSettings(Settings):
    """Describes a site's SLURM cluster: the config's `cluster` block, or `slurm/cluster.yaml`."""

    account: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """The account to charge."""
    cpu_partition: str | None = None
    """The partition for jobs without GPUs. By default the cluster's default partition."""
    gpu_partition: str | None = None
    """The partition for jobs that ask for GPUs."""
    setup: str | None = None
    """The path of a bash script that every job sources first, such as for `module load` and NCCL variables."""
    container: str | None = None
    """A command that runs its arguments in a container, such as `apptainer exec --nv image.sif`."""
    cpu_jobs: CpuResources = CpuResources()
    """What each CPU stage asks for."""
    gpu_jobs: GpuResources = GpuResources()
    """The defaults for every run's `resources`."""
    controller_time: Minutes = 24 * 60
    """The time limit of the job that `shardline submit` starts. Before the limit, a new job takes over."""

    def cpu_allocation(self) -> Allocation:
        """Returns the allocation for a CPU stage."""
        jobs = self.cpu_jobs
        return Allocation(jobs.time, jobs.memory_gb, self.account, self.cpu_partition, jobs.qos)

    def gpu_allocation(
        self,
        resources: GpuResources,
        parallel: ParallelSettings,
        request: MemoryRequest | None = None,
        *,
        one_rank: bool = False,
    ) -> Allocation:
        """Returns the allocation for a run's training, or with `one_rank` for its prediction in one process.

        `request` gives the default memory, and the GPUs of a prediction. Until it is known, a rank gets 8 GB.
        """
        wanted = resources.with_defaults(self.gpu_jobs)
        request = request if request and not request.local_host else MemoryRequest()
        needed_gb = request.predict_gb if one_rank else request.train_gb
        ranks = 1 if one_rank else parallel.ranks_per_node
        default_gpus = 0 if parallel.device == "cpu" else parallel.ranks_per_node
        gpus = default_gpus if wanted.gpus_per_node is None else wanted.gpus_per_node
        return Allocation(
            minutes=wanted.time or 4 * 60,
            memory_gb=wanted.memory_gb or needed_gb or 8 * parallel.ranks_per_node,
            account=self.account,
            partition=wanted.partition or (self.gpu_partition if gpus else self.cpu_partition),
            qos=wanted.qos,
            nodes=1 if one_rank else parallel.nodes,
            cpus=ranks * (wanted.cpus_per_rank or 4),
            gpus=min(gpus, max(request.predict_gpus, 1)) if one_rank else gpus,
            gpu_type=wanted.gpu_type,
            constraint=wanted.constraint,
        )
