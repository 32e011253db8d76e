"""The `check_model` stage: repeats the model checks of `shardline check` on the model that the run will train."""

import logging
from dataclasses import replace

from workflow_lib.checks.architecture import check_architecture
from workflow_lib.checks.memory import MemoryChecker, MemoryLimits
from workflow_lib.checks.modules import check_modules
from workflow_lib.checks.packing import check_packing_support
from workflow_lib.checks.report import CheckReport
from workflow_lib.checks.workloads import PlannedWorkload, SyntheticWorkload, Workload
from workflow_lib.config.cluster import MemoryRequest
from workflow_lib.config.problems import ConfigError
from workflow_lib.core.processes import host_name
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.runs import CheckModelJob
from workflow_lib.training.builders import ModelBuilder
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def check_model(job: CheckModelJob, context: JobContext) -> None:
    """Checks the run's module patterns, packing and memory. Raises on errors, and else writes what its jobs need."""
    store, report, request = RunStore.for_run(context.layout, job.run), CheckReport(), MemoryRequest()
    spec, config = store.spec, store.spec.hf_config
    model = ModelBuilder.from_store(store).build(with_adapter=False).net
    check_modules(job.run, job.settings, model, config, spec.head, spec.tokenizer, report)
    check_packing_support(job.run, job.settings, spec.unpackable_reason, report)
    if not report.errors:
        if spec.steps:
            check_architecture(store, spec.resolve_batching(job.settings.batching).packed)
        request = _check_memory(job, store, context.on_cluster, report)
    for line in [*report.evidence["parallelism"], *report.evidence["memory"]]:
        log.info("%s.", line)
    for line in report.skipped["memory"]:
        log.warning("%s.", line)
    for problem in report.problems:
        if problem.severity == "warning":
            log.warning("%s", problem)
    if report.errors:
        raise ConfigError(report.errors)
    request.model_copy(update={"local_host": None if context.on_cluster else host_name()}).write(
        context.layout.run(job.run).model_check_marker
    )


def _check_memory(job: CheckModelJob, store: RunStore, on_cluster: bool, report: CheckReport) -> MemoryRequest:
    """Rehearses the run. Not fitting this machine is left for `train` to refuse, since the run may train elsewhere."""
    batching = store.spec.resolve_batching(job.settings.batching)
    resources = job.settings.resources.with_defaults(job.cluster.gpu_jobs)
    run = job.settings.model_copy(update={"batching": batching, "resources": resources})
    if not on_cluster:
        run = run.model_copy(update={"parallel": run.parallel.for_single_node()})
    limits = MemoryLimits.for_cluster(run, job.cluster) if on_cluster else MemoryLimits.for_this_machine(run)
    if store.spec.steps:
        workload: Workload = PlannedWorkload(store)
    else:
        workload = SyntheticWorkload(ModelBuilder.from_store(store), run.batching.cutoff_len)
    will_train = bool(store.spec.steps) and not store.is_finished
    request = MemoryChecker(job.run, run, workload, limits, report).check(will_train)
    if on_cluster or not (errors := report.errors):
        return request
    report.problems = [replace(problem, severity="warning") for problem in report.problems]
    return request.model_copy(update={"local_problem": str(errors[0])})
