"""Decides which of a workflow's jobs share a SLURM job, so that the user waits in the queue as seldom as possible.

- Where a split has several parts, each part's `convert`, `validate_part` and `encode` form a group.
- All other CPU jobs that wait for the same rounds of parts, and for the same trainings, form a group.
- A training and its predictions form a group, and short trainings on one GPU each join one another.
- Each part of a dataset that a model is applied to has a SLURM job of its own.

A node is one of Snakemake's jobs, and a `Job` is Shardline's description of the work that it does.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.workload_sizes import estimate_input_bytes, estimate_training_tokens
from workflow_lib.stages.jobs import Job
from workflow_lib.stages.jobs.data import SplitJob
from workflow_lib.stages.jobs.tokens import EncodeJob

GPU_STAGES = ("train", "predict", "apply_part", "trial", "profile")
"""The stages whose jobs ask for a run's `resources`, and not for `cpu_jobs`."""
MAX_LOCAL_BYTES = 2e9
"""The most raw data that a job may work on if it is to run on the controller's machine."""
MAX_SHORT_RUN_TOKENS = 10_000_000
"""The most tokens in a training that shares its allocation."""
MIN_RUN_TOKENS = 1_000_000
"""A shorter training counts as this many tokens, for the time that it takes to start."""
TOKENS_PER_SHARED_GPU = 30_000_000
"""The most tokens for each GPU of a shared allocation. By their FLOPs, an 8B model needs under 3 hours of an A100."""

Node = Any
Dependencies = Mapping[Node, Collection[Node]]
"""Maps each node that has to run to those that it waits for."""


@dataclass(eq=False)
class JobGroup:
    """Holds the nodes that share a SLURM job, each after those that it waits for."""

    branches: list[list[Node]] = field(default_factory=list)
    """A list of nodes for each training, which get a GPU of their own. A group of CPU jobs has one list."""
    is_local: bool = False
    """Whether the nodes run on the controller's machine instead."""

    @property
    def nodes(self) -> list[Node]:
        """All the group's nodes."""
        return [node for branch in self.branches for node in branch]


def plan_groups(snapshot: ConfigSnapshot, jobs: Mapping[Node, Job], dependencies: Dependencies) -> list[JobGroup]:
    """Puts each node of `jobs` into a group. The other nodes in `dependencies` are local jobs or the user's own."""
    with suppress(CycleError):  # a user's changes to the rules' inputs can make two groups wait for each other
        groups = _merge_units(snapshot, jobs, dependencies)
        count_waits(groups, dependencies)
        return groups
    return [JobGroup([[node]]) for node in jobs]


def count_waits(groups: Collection[JobGroup], dependencies: Dependencies) -> int:
    """Returns the most SLURM jobs that follow one another. Raises `CycleError` if groups wait for each other."""
    waits: dict[Hashable, int] = {}
    graph = _contract(dependencies, {node: group for group in groups for node in group.nodes})
    for unit in TopologicalSorter(graph).static_order():
        is_queued = isinstance(unit, JobGroup) and not unit.is_local
        waits[unit] = is_queued + max((waits[earlier] for earlier in graph[unit]), default=0)
    return max(waits.values(), default=0)


def _merge_units(snapshot: ConfigSnapshot, jobs: Mapping[Node, Job], dependencies: Dependencies) -> list[JobGroup]:
    """Merges the units, which are the parts, the trainings and single nodes, by what each of them waits for."""
    unit_of = {node: _find_unit(snapshot, job) or node for node, job in jobs.items()}
    members = defaultdict[Hashable, list[Node]](list)
    for node in filter(jobs.__contains__, TopologicalSorter(dependencies).static_order()):
        members[unit_of[node]].append(node)

    graph, groups = _contract(dependencies, unit_of), dict[Hashable, JobGroup]()
    rounds: dict[Hashable, int] = {}  # of parts, which are over once the unit is
    trainings: dict[Hashable, frozenset[JobGroup]] = {}  # the GPU groups that are over once the unit is
    shared_tokens = defaultdict[Hashable, int](int)
    for unit in TopologicalSorter(graph).static_order():
        rounds[unit] = max((rounds[earlier] for earlier in graph[unit]), default=0)
        trainings[unit] = frozenset().union(*(trainings[earlier] for earlier in graph[unit]))
        if not (nodes := members[unit]):
            continue
        first, upstream = jobs[nodes[0]], (rounds[unit], trainings[unit])
        if first.stage in GPU_STAGES:
            key = _find_shared_allocation(snapshot, first, upstream, shared_tokens) or unit
            groups.setdefault(key, JobGroup()).branches.append(nodes)
            trainings[unit] |= {groups[key]}
        elif unit in jobs:
            groups.setdefault(upstream, JobGroup([[]], is_local=bool(trainings[unit]))).branches[0].extend(nodes)
        else:
            groups[unit] = JobGroup([nodes])
            rounds[unit] += 1

    for group in groups.values():
        if jobs[group.nodes[0]].stage not in GPU_STAGES and (group.is_local or snapshot.config.cluster.cpu_jobs.local):
            group.is_local = all(estimate_input_bytes(snapshot, jobs[node]) <= MAX_LOCAL_BYTES for node in group.nodes)
    return list(groups.values())


def _find_unit(snapshot: ConfigSnapshot, job: Job) -> Hashable | None:
    """Returns a key that the jobs of one part, or of one training, have in common. Other jobs get None."""
    if job.stage in ("train", "predict"):
        run = job.wildcards["run"]  # runs that differ only in how they predict have one training
        return "training", snapshot.config.training_owner_by_run[run], str(snapshot.config.runs[run].task.vision_source)
    if isinstance(job, SplitJob) and job.split.num_parts > 1 and "part" in job.wildcards:
        return "part", str(job.split), job.wildcards["part"], isinstance(job, EncodeJob) and job.waits_for_dataset
    return None


def _find_shared_allocation(
    snapshot: ConfigSnapshot, job: Job, upstream: Hashable, shared_tokens: defaultdict[Hashable, int]
) -> Hashable | None:
    """Returns a key for the short trainings that can share an allocation with this one, or None if none can.

    `shared_tokens` counts the tokens of the trainings that have been given each kind of allocation so far.
    """
    cluster, run = snapshot.config.cluster, job.wildcards["run"]
    settings, tokens = snapshot.config.runs[run], max(estimate_training_tokens(snapshot, run), MIN_RUN_TOKENS)
    allocation = cluster.gpu_allocation(settings.resources, settings.parallel)
    is_short = job.stage in ("train", "predict") and tokens <= MAX_SHORT_RUN_TOKENS
    if not (is_short and cluster.shared_gpus and allocation.nodes == 1 and allocation.gpus <= 1):
        return None
    kind = (upstream, replace(allocation, memory_gb=0))
    shared_tokens[kind] += tokens
    return kind, (shared_tokens[kind] - 1) // (cluster.shared_gpus * TOKENS_PER_SHARED_GPU)


def _contract(dependencies: Dependencies, unit_of: Mapping[Node, Hashable]) -> dict[Hashable, list[Hashable]]:
    """Returns the graph in which the nodes of each unit are one node."""
    graph = defaultdict[Hashable, dict[Hashable, None]](dict)
    for node, earlier in dependencies.items():
        graph[unit_of.get(node, node)].update(dict.fromkeys(unit_of.get(other, other) for other in earlier))
    return {unit: [other for other in earlier if other != unit] for unit, earlier in graph.items()}
