"""Defines the settings that describe a SLURM cluster, and computes each job's allocation from them."""

import math
import os
import re
import shlex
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


def _join_partitions(value: Any) -> Any:
    names = value if isinstance(value, list) else [value]
    if not all(type(name) in (str, int) for name in names):
        return value
    return ",".join(re.findall(r"[^\s,]+", ",".join(map(str, names)))) or None


Partitions = Annotated[str | None, BeforeValidator(_join_partitions)]
"""Defines the type of a partition's name, or of a list of them, which becomes the comma-separated list of sbatch."""
Account = Annotated[str, Field(coerce_numbers_to_str=True)]

_SETTINGS_BY_FLAG = {
    "account": "`account`",
    "partition": "`partition`",
    "time": "`time`",
    "mem|mem-per-cpu|mem-per-gpu": "`memory_gb`",
    "qos": "`qos`",
    "constraint": "`constraint`, which GPU jobs have",
    "nodes|ntasks.*": "`parallel.nodes`",
    "cpus-per-.*": "`cpus_per_rank`",
    "gres|gpus.*": "`gpus_per_node` and `gpu_type`",
}
_RESERVED_FLAGS = "job-name|output|error|comment|export|chdir|workdir|parsable|wrap|array|clusters|wait|test-only"


def _refuse_own_flag(name: str) -> None:
    """Raises if Shardline sets or relies on the sbatch flag of this name."""
    if re.fullmatch(_RESERVED_FLAGS, name):
        raise ValueError(f"remove `--{name}`, without which Shardline could not follow its jobs")
    for pattern, setting in _SETTINGS_BY_FLAG.items():
        if re.fullmatch(pattern, name):
            raise ValueError(f"in place of `--{name}`, set {setting}")


def _parse_sbatch_flags(value: Any) -> Any:
    is_list = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    if not is_list and not isinstance(value, str):
        return value
    words = [word for item in (value if is_list else [value]) for word in shlex.split(item)]
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("--"):
            _refuse_own_flag(word[2:].partition("=")[0])
        elif word.startswith("-") or "=" in before or not before.startswith("--"):  # so it is not a flag's value
            raise ValueError(f"'{word}' is not a long flag. Write each as `--flag=value`, such as `--exclude=node7`")
    return [shlex.quote(word) for word in words]


SbatchFlags = Annotated[list[str], BeforeValidator(_parse_sbatch_flags)]
"""Defines the type of further flags for sbatch, as a list or as one string. Each word is kept quoted for a shell."""


class CpuResources(Settings):
    """Sets what the SLURM jobs of the CPU stages ask for."""

    local: bool = False
    """Runs the CPU stages of up to 2 GB of raw data on the controller's machine, for sites that allow it."""
    time: Minutes | None = None
    """Each job's time limit: `90m`, `12h`, `2d`, `1-12:00:00`, or a number of minutes. By default it follows from the
    size of the job's input."""
    memory_gb: PositiveFloat | None = None
    """Each job's memory. By default it follows from the size of the job's input."""
    qos: str | None = None
    """SLURM's quality of service."""
    account: Account | None = None
    """The account to charge instead of the cluster's."""
    partition: Partitions = None
    """The partition, or a list of them, to use instead of the cluster's `cpu_partition`."""
    sbatch: SbatchFlags | None = None
    """Further flags for sbatch, such as `[--exclude=node7, --mail-type=FAIL]`."""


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
    partition: Partitions = None
    """The partition, or a list of them, to use instead of the cluster's `gpu_partition` or `cpu_partition`."""
    qos: str | None = None
    """SLURM's quality of service."""
    account: Account | None = None
    """The account to charge instead of the cluster's."""
    sbatch: SbatchFlags | None = None
    """Further flags for sbatch, such as `[--reservation=deadline]`. A run's flags replace those of `gpu_jobs`."""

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
    sbatch: str = ""
    """Further flags for sbatch, quoted for a shell."""
    nodes: int = 1
    cpus: int = 1
    gpus: int = 0
    gpu_type: str | None = None
    constraint: str | None = None

    @property
    def sbatch_options(self) -> list[str]:
        """The account, partition, QOS, memory and further flags, for a job that is submitted without Snakemake."""
        site = {"account": self.account, "partition": self.partition, "qos": self.qos}
        options = [f"--{name}={value}" for name, value in site.items() if value]
        return [*options, f"--mem={round(self.memory_gb * 1000)}", *shlex.split(self.sbatch)]


class ClusterSettings(Settings):
    """Describes a site's SLURM cluster: the config's `cluster` block, or `slurm/cluster.yaml`."""

    account: Account | None = None
    """The account to charge."""
    cpu_partition: Partitions = None
    """The partition for jobs without GPUs, or a list of them. By default the cluster's default partition."""
    gpu_partition: Partitions = None
    """The partition for jobs that ask for GPUs, or a list, of which SLURM takes the first that can start the job."""
    setup: str | None = None
    """The path of a bash script that every job sources first, such as for `module load` and NCCL variables."""
    container: str | None = None
    """A command that runs its arguments in a container, such as `apptainer exec --nv image.sif`."""
    container_python: str = "python3"
    """The Python that runs in the container. It must have the same Shardline and minor version as the one outside."""
    cpu_jobs: CpuResources = CpuResources()
    """What the CPU stages ask for, and where they run."""
    gpu_jobs: GpuResources = GpuResources()
    """The defaults for every run's `resources`."""
    shared_gpus: NonNegativeInt = 4
    """The most GPUs in an allocation that short trainings on one GPU share, such as those of a small sweep. With 0,
    every training is a job of its own."""
    controller_time: Minutes = 24 * 60
    """The time limit of the job that `shardline submit` starts. Before the limit, a new job takes over."""

    @property
    def image(self) -> str | None:
        """The last file among the arguments of `container`, or None if none of them is a file."""
        return next(filter(os.path.isfile, reversed(shlex.split(self.container or "")[1:])), None)

    def cpu_allocation(self, minutes: int = 120, memory_gb: float = 4) -> Allocation:
        """Returns the allocation for a CPU job that needs this time and memory, unless `cpu_jobs` sets them."""
        jobs = self.cpu_jobs
        account, partition = jobs.account or self.account, jobs.partition or self.cpu_partition
        flags = " ".join(jobs.sbatch or ())
        return Allocation(jobs.time or minutes, jobs.memory_gb or memory_gb, account, partition, jobs.qos, flags)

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
            account=wanted.account or (self.account if gpus else self.cpu_allocation().account),
            partition=wanted.partition or (self.gpu_partition if gpus else self.cpu_allocation().partition),
            qos=wanted.qos,
            sbatch=" ".join(wanted.sbatch or ()),
            nodes=1 if one_rank else parallel.nodes,
            cpus=ranks * (wanted.cpus_per_rank or 4),
            gpus=min(gpus, max(request.predict_gpus, 1)) if one_rank else gpus,
            gpu_type=wanted.gpu_type,
            constraint=wanted.constraint,
        )
