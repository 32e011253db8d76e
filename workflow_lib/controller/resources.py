"""Computes what each rule asks SLURM for, as resources for Snakemake's SLURM executor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from workflow_lib.config.cluster import Allocation, MemoryRequest
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.job_groups import GPU_STAGES
from workflow_lib.controller.snakemake_internals import WorkflowState
from workflow_lib.controller.workload_sizes import CpuNeeds, estimate_cpu_needs
from workflow_lib.core.layout import RunLayout
from workflow_lib.stages.jobs import Job
from workflow_lib.training.store import RunStore

TRIAL_MINUTES = 20
"""The longest time limit of a `trial` job, which rehearses a run's heaviest step, a save and a resume."""
PUBLISHING_NEEDS = CpuNeeds(minutes=10, memory_gb=4)
"""What a `train` job asks for that only copies the model of a training that finished earlier."""
EXPORTING_NEEDS = CpuNeeds(minutes=120, memory_gb=4)
"""What a `train` job asks for that exports its base model, with `max_steps: 0`."""


def will_train(snapshot: ConfigSnapshot, job: Job) -> bool:
    """Returns whether this is a `train` job with steps left to take, as far as can be told before it is planned."""
    if job.stage != "train" or not snapshot.config.runs[run := job.wildcards["run"]].training.has_training_steps:
        return False
    store = RunStore.for_run_if_planned(snapshot.layout, run) if snapshot.has_current_plan(run) else None
    return not (store and store.is_finished)


def compute_allocation(snapshot: ConfigSnapshot, job: Job) -> Allocation:
    """Returns what a job would ask for on its own. A `train` job that has no steps to take asks for no GPU."""
    cluster = snapshot.config.cluster
    if job.stage not in GPU_STAGES:
        return cluster.cpu_allocation(*estimate_cpu_needs(snapshot, job))
    settings = snapshot.config.runs[run := job.wildcards["run"]]
    if job.stage == "train" and not will_train(snapshot, job):
        if not settings.training.has_training_steps:
            return cluster.cpu_allocation(*EXPORTING_NEEDS)
        allocation = cluster.cpu_allocation(*PUBLISHING_NEEDS)
        return replace(allocation, minutes=min(allocation.minutes, PUBLISHING_NEEDS.minutes))
    # This is asked again when the job is submitted, and by then `plan` and `check_model` have run.
    request = MemoryRequest.read_if_checked(snapshot.layout.run(run).model_check_marker)
    one_rank = job.stage in ("predict", "apply_part")
    allocation = cluster.gpu_allocation(settings.resources, settings.parallel, request, one_rank=one_rank)
    is_trial = job.stage in ("trial", "profile")
    return replace(allocation, minutes=min(allocation.minutes, TRIAL_MINUTES)) if is_trial else allocation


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


def build_rule_resources(snapshot: ConfigSnapshot, get_job: Callable[[Any], Job]) -> dict[str, Callable[[Any], Any]]:
    """Returns a rule's `resources`: for each name, a function from a job's wildcards to the value."""
    names, values = list(to_executor_resources(snapshot.config.cluster.cpu_allocation())), dict[str, Any]()
    last_job = None

    def resource(name: str, wildcards: Any) -> Any:
        nonlocal last_job
        # Snakemake asks for one job's resources in a row, so the files behind them are read once for all the names.
        if (job := get_job(wildcards)) is not last_job or name not in values:
            values.update(to_executor_resources(compute_allocation(snapshot, last_job := job)))
        return values.pop(name)

    return {name: partial(resource, name) for name in names}
