"""Computes what each rule asks SLURM for, as resources for Snakemake's SLURM executor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from workflow_lib.config.cluster import Allocation, MemoryRequest
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.resubmission import JobRetries
from workflow_lib.controller.slurm_executor import name_job
from workflow_lib.controller.snakemake_internals import WorkflowState
from workflow_lib.core.layout import RunLayout
from workflow_lib.training.store import RunStore

TRIAL_MINUTES = 20
"""The longest time limit of a `trial` job, which rehearses a run's heaviest step, a save and a resume."""
NO_OP_MINUTES = 10
"""The longest time limit of a `train` job that only exports a model whose training finished earlier."""


def compute_allocation(snapshot: ConfigSnapshot, stage: str, run: str | None) -> Allocation:
    """Returns a job's first allocation. `run` is None for a job that belongs to no run.

    A `train` job that has no steps to take asks for no GPU.
    """
    cluster = snapshot.config.cluster
    if run is None or stage not in ("train", "trial", "profile", "predict"):
        return cluster.cpu_allocation()
    settings = snapshot.config.runs[run]
    # Snakemake asks again when the job is ready, and by then `plan` and `check_model` have run.
    request = MemoryRequest.read_if_checked(snapshot.layout.run(run).model_check_marker)
    allocation = cluster.gpu_allocation(settings.resources, settings.parallel, request, one_rank=stage == "predict")
    if stage in ("trial", "profile"):
        return replace(allocation, minutes=min(allocation.minutes, TRIAL_MINUTES))
    if stage == "train":
        store = RunStore.for_run_if_planned(snapshot.layout, run)
        if not settings.training.has_training_steps:
            return cluster.cpu_allocation()
        if store and store.is_finished:
            return replace(cluster.cpu_allocation(), minutes=min(cluster.cpu_jobs.time, NO_OP_MINUTES))
    return allocation


def get_cluster_flag(workflow: WorkflowState, run: RunLayout) -> str:
    """Returns the flag that makes `check_model` check for a SLURM job, or nothing if the run will train locally.

    The flag is a param, so a run that moves is checked again. A dry run knows no executor, and repeats the last flag.
    """
    if workflow.is_dry_run and (request := MemoryRequest.read_if_checked(run.model_check_marker)):
        return "" if request.local_host else "--on-cluster"
    return "--on-cluster" if workflow.submits_jobs() else ""


def to_executor_resources(allocation: Allocation) -> dict[str, Any]:
    """Translates an allocation into the resource names of Snakemake's SLURM executor."""
    gpu = ":".join(filter(None, ["gpu", allocation.gpu_type, str(allocation.gpus)]))
    spans_nodes = allocation.nodes > 1
    return {
        "runtime": allocation.minutes,
        "mem_mb": round(allocation.memory_gb * 1000),
        "cpus_per_task": allocation.cpus,
        "slurm_account": allocation.account,
        "slurm_partition": allocation.partition,
        "qos": allocation.qos,
        "constraint": allocation.constraint,
        "gres": gpu if allocation.gpus else None,
        "tasks_per_gpu": 0 if allocation.gpus else None,  # or the rule would run once for each GPU
        "slurm_extra": allocation.sbatch or None,
        "nodes": allocation.nodes,
        # With `mpi`, the executor lets Shardline call srun. The executor refuses `mpi` for a single task.
        "mpi": "srun" if spans_nodes else None,
        "tasks": allocation.nodes if spans_nodes else None,
    }


def build_rule_resources(snapshot: ConfigSnapshot, stage: str, retries: JobRetries) -> dict[str, Callable[[Any], Any]]:
    """Returns a rule's `resources`: for each name, a function from a job's wildcards to the value."""

    def resource(name: str, wildcards: Any) -> Any:
        first = compute_allocation(snapshot, stage, wildcards.get("run"))
        return to_executor_resources(retries.get_allocation(name_job(stage, dict(wildcards.items())), first))[name]

    return {name: partial(resource, name) for name in to_executor_resources(snapshot.config.cluster.cpu_allocation())}
