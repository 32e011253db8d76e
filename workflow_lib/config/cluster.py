"""What a site tells Shardline about its cluster, and what a job asks of it."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from workflow_lib.core.settings import Settings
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


def _validate_gpu_type(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.]+", name):
        raise ValueError(
            "Snakemake's executor takes only letters, digits, `_` and `.`. Use `constraint` or `partition`"
        )
    return name


class CpuResources(Settings):
    time: Minutes = 120
    """The time limit: `90m`, `12h`, `2d`, `1-12:00:00`, or a number of minutes."""
    memory_gb: PositiveFloat = 4
    """For each job."""
    qos: str | None = None
    """The quality of service."""


class GpuResources(Settings):
    """What is not set here comes from the cluster's `gpu_jobs`."""

    time: Minutes | None = None
    """The time limit of one attempt, by default 4h. A longer training is resubmitted."""
    memory_gb: PositiveFloat | None = None
    """For each node. By default 8 for each rank on it."""
    cpus_per_rank: PositiveInt | None = None
    """By default 4."""
    gpus_per_node: NonNegativeInt | None = None
    """By default one for each rank, or none with `device: cpu`. Set 0 on a cluster without GPUs."""
    gpu_type: Annotated[str, AfterValidator(_validate_gpu_type)] | None = None
    """As in `--gres=gpu:TYPE:N`."""
    gpu_memory_gb: PositiveFloat | None = None
    """Of one GPU. Only the estimate of memory reads it, and takes 80 by default."""
    constraint: str | None = None
    """Node features, as in `--constraint`."""
    partition: str | None = None
    """In place of the cluster's `gpu_partition`."""
    qos: str | None = None
    """The quality of service."""

    def with_defaults(self, defaults: Self) -> Self:
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


@dataclass(frozen=True)
class Allocation:
    """One job's request. CPUs, memory and GPUs are for each node."""

    minutes: int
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
    account: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """The account to charge."""
    cpu_partition: str | None = None
    """For jobs without GPUs. By default the cluster's default partition."""
    gpu_partition: str | None = None
    """For `train` and `predict`."""
    setup: str | None = None
    """A bash script that every job sources first: `module load`, NCCL variables."""
    container: str | None = None
    """A command that runs its arguments in a container, such as `apptainer exec --nv image.sif`."""
    cpu_jobs: CpuResources = CpuResources()
    """What each CPU stage asks for."""
    gpu_jobs: GpuResources = GpuResources()
    """Defaults for every run's `resources`."""
    controller_time: Minutes = 24 * 60
    """The time limit of the job that `shardline submit` starts. It hands over to another before the end."""

    def cpu_allocation(self) -> Allocation:
        return Allocation(
            self.cpu_jobs.time, self.cpu_jobs.memory_gb, self.account, self.cpu_partition, self.cpu_jobs.qos
        )

    def gpu_allocation(
        self, resources: GpuResources, parallel: ParallelSettings, *, one_rank: bool = False
    ) -> Allocation:
        wanted = resources.with_defaults(self.gpu_jobs)
        ranks = 1 if one_rank else parallel.ranks_per_node
        gpus = wanted.gpus_per_node
        if gpus is None:
            gpus = 0 if parallel.device == "cpu" else ranks
        return Allocation(
            minutes=wanted.time or 4 * 60,
            memory_gb=wanted.memory_gb or 8 * parallel.ranks_per_node,  # one rank then holds what all of them did
            account=self.account,
            partition=wanted.partition or (self.gpu_partition if gpus else self.cpu_partition),
            qos=wanted.qos,
            nodes=1 if one_rank else parallel.nodes,
            cpus=ranks * (wanted.cpus_per_rank or 4),
            gpus=min(gpus, 1) if one_rank else gpus,
            gpu_type=wanted.gpu_type,
            constraint=wanted.constraint,
        )
