"""Works out what a group of jobs asks SLURM for, what it is called, and in which order its jobs run.

A node is one of Snakemake's jobs, and a `Job` is Shardline's description of the work that it does. A branch holds the
nodes of one training, or all the nodes of a group of CPU jobs. Resources have the names of Snakemake's SLURM executor.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.job_groups import GPU_STAGES, Node
from workflow_lib.controller.resources import will_train
from workflow_lib.controller.workload_sizes import START_MINUTES
from workflow_lib.core.formatting import format_count, format_duration
from workflow_lib.core.slurm import PartitionLimits
from workflow_lib.stages.jobs import Job

MAX_CPUS = 4
"""The most jobs of a CPU group that run at once."""
MINUTES_PER_JOB = 0.25
"""The time that a CPU group gets for starting each of its jobs."""

Resources = dict[str, Any]


@dataclass(frozen=True)
class GroupRequest:
    """Describes one submission of the nodes of a group that have yet to run."""

    name: str
    """The SLURM job's name, such as `tagger:train` or `news:prepare:train.3`."""
    resources: Resources
    branches: list[list[list[Node]]]
    """The nodes of each branch, as one list, or as a training and then the nodes that may follow it if time allows."""
    parallel_branches: int = 1
    """How many branches run at once, each on a GPU of its own if they have any."""
    parallel_jobs: int = 1
    """How many nodes of a branch run at once."""

    @property
    def gpus(self) -> int:
        """The number of GPUs on all the nodes."""
        return _count_gpus(self.resources) * int(self.resources.get("nodes", 1))

    def describe_resources(self) -> str:
        """Returns a phrase such as "2 GPUs, 8 CPUs and 16 GB, for 4.0 h"."""
        nodes, cpus = self.resources.get("nodes", 1), self.resources.get("cpus_per_task", 1)
        gpus = f"{format_count(gpus, 'GPU')}, " if (gpus := _count_gpus(self.resources)) else ""
        each = f"{gpus}{format_count(cpus, 'CPU')} and {self.resources['mem_mb'] / 1000:g} GB"
        time = format_duration(60 * self.resources["runtime"])
        return f"{f'{nodes} nodes of ' if nodes > 1 else ''}{each}, for {time}"


def build_request(
    snapshot: ConfigSnapshot,
    branches: Sequence[Sequence[Node]],
    jobs: Mapping[Node, Job],
    resources_of: Callable[[Node], Resources],
    limits_of: Callable[[str | None], PartitionLimits],
) -> GroupRequest:
    """Combines the nodes' own resources. `limits_of` tells what the nodes of a partition have."""
    nodes = [node for branch in branches for node in branch]
    wanted, name = {node: resources_of(node) for node in nodes}, _name_group(snapshot, [jobs[node] for node in nodes])
    if jobs[nodes[0]].stage not in GPU_STAGES:
        width = max(Counter(jobs[node].stage for node in nodes).values())
        resources, at_once = _combine_cpu_jobs(snapshot, list(wanted.values()), width, limits_of)
        return GroupRequest(name, resources, [[nodes]], parallel_jobs=at_once)

    trainings = [branch[0] for branch in branches if will_train(snapshot, jobs[branch[0]])]
    predictions = [node for node in nodes if jobs[node].stage == "predict"]
    resources = wanted[(trainings or predictions or nodes)[0]] | {"mem_mb": max(r["mem_mb"] for r in wanted.values())}
    steps = [[branch[:1], branch[1:]] if branch[0] in trainings else [branch] for branch in map(list, branches)]
    count = min(len(branches), snapshot.config.cluster.shared_gpus) if trainings or predictions else 1
    if count > 1:
        gpu_type = resources["gres"].split(":")[1] if resources.get("gres", "").count(":") == 2 else None
        each = (resources["cpus_per_task"], resources["mem_mb"], _count_gpus(resources), gpu_type)
        count = min(count, limits_of(resources.get("slurm_partition")).count_fitting(*each) or count)
        resources |= {name: count * resources[name] for name in ("cpus_per_task", "mem_mb")}
        resources |= {"gres": f"{resources['gres'].rpartition(':')[0]}:{count}"} if _count_gpus(resources) else {}
    return GroupRequest(name, resources, [list(filter(None, branch)) for branch in steps], max(count, 1))


def _combine_cpu_jobs(
    snapshot: ConfigSnapshot, wanted: list[Resources], width: int, limits_of: Callable[[str | None], PartitionLimits]
) -> tuple[Resources, int]:
    """Returns the resources, and how many jobs run at once. A figure in `cpu_jobs` stands for the whole group.

    Otherwise the group asks for the time of all its jobs, and for the memory of those that run at once.
    """
    given, limits = snapshot.config.cluster.cpu_jobs, limits_of(wanted[0].get("slurm_partition"))
    memories, times = sorted(each["mem_mb"] for each in wanted), [each["runtime"] for each in wanted]
    cpus = 1 if given.memory_gb else min(width, MAX_CPUS, limits.count_fitting(1, memories[-1]) or MAX_CPUS)
    work = sum(max(minutes - START_MINUTES, 0) + MINUTES_PER_JOB for minutes in times)
    runtime = max(times) if given.time else limits.cap_minutes(START_MINUTES + math.ceil(work))
    memory = memories[-1] if given.memory_gb else limits.cap_memory(sum(memories[-cpus:]))
    most_cpus = max(cpus, *(each["cpus_per_task"] for each in wanted))
    return wanted[0] | {"cpus_per_task": most_cpus, "mem_mb": memory, "runtime": runtime}, cpus


def _count_gpus(resources: Resources) -> int:
    count = str(resources.get("gres", "")).rpartition(":")[2]
    return int(count) if count.isdigit() else 0


def _name_group(snapshot: ConfigSnapshot, jobs: Sequence[Job]) -> str:
    """Names a group by its run, sweep or dataset, and by its stage. Further runs or datasets are counted: `sft+1`."""
    runs = list(dict.fromkeys(job.wildcards["run"] for job in jobs if "run" in job.wildcards))
    families = (snapshot.config.sweep_of(run) or snapshot.config.fold_parent(run) or run for run in runs)
    subjects = runs if len(runs) == 1 else list(dict.fromkeys(families))
    first, *others = sorted(subjects or {job.wildcards["dataset"] for job in jobs})
    stages = {job.stage for job in jobs}
    stage = "train" if "train" in stages else "prepare" if len(stages) > 1 else jobs[0].stage
    parts = {(job.wildcards.get("split"), job.wildcards.get("part")) for job in jobs}
    part = f":{jobs[0].wildcards['split']}.{jobs[0].wildcards['part']}" if len(parts) == 1 and all(*parts) else ""
    return f"{first}{f'+{len(others)}' if others else ''}:{stage}{part}"
