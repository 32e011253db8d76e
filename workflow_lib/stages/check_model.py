"""The `check_model` stage: repeats the model checks of `shardline check` on the model that the run will train."""

import logging

from workflow_lib.checks.architecture import check_architecture
from workflow_lib.checks.memory import ModelSize, check_memory
from workflow_lib.checks.modules import check_modules
from workflow_lib.checks.packing import check_packing_support
from workflow_lib.checks.report import CheckReport
from workflow_lib.config.problems import ConfigError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.runs import CheckModelJob
from workflow_lib.training.builders import ModelBuilder
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def check_model(job: CheckModelJob, context: JobContext) -> None:
    """Checks the run's module patterns, packing and memory. Raises on errors, and otherwise writes a marker file."""
    store, report = RunStore.for_run(context.layout, job.run), CheckReport()
    spec, config = store.spec, store.spec.hf_config
    model = ModelBuilder.from_store(store).build(with_adapter=False).net
    check_modules(job.run, job.settings, model, config, spec.head, spec.tokenizer, report)
    size = ModelSize.from_model(model, config)
    check_packing_support(job.run, job.settings, spec.unpackable_reason, report)
    check_memory(job.run, job.settings, job.cluster, size, report)
    for line in [*report.evidence["parallelism"], *report.evidence["memory"]]:
        log.info("%s.", line)
    for problem in report.problems:
        if problem.severity == "warning":
            log.warning("%s", problem)
    if report.errors:
        raise ConfigError(report.errors)
    if spec.steps:
        check_architecture(store, spec.resolve_batching(job.settings.batching).packed)
    atomic_write_text(context.layout.run(job.run).model_check_marker, "")
