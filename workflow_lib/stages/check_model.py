"""The gates of `shardline check` that need the model, on the very one that the run will train."""

import logging
import math

from workflow_lib.checks.memory import ModelSize, check_memory
from workflow_lib.checks.packing import check_strategy
from workflow_lib.checks.verdict import Verdict
from workflow_lib.config.problems import ConfigError
from workflow_lib.core.files import write_text
from workflow_lib.models.files import weight_shapes
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.runs import CheckModelJob
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)


def check_model(job: CheckModelJob, context: Context) -> None:
    store, files, verdict = Store.of_run(context.layout, job.run), context.layout.run(job.run), Verdict()
    spec, config = store.spec, store.spec.architecture
    has_patterns = job.module_settings or spec.training.freeze or spec.training.lora
    if has_patterns or spec.task.modalities or spec.weights.is_config_alone:
        from workflow_lib.checks.modules import check_modules
        from workflow_lib.training.assembly import build_model

        net = build_model(store, packed=False, hollow=True, with_adapter=False).net
        check_modules(job.run, job.settings, net, config, spec.head, spec.tokenizer, verdict)
        size = ModelSize.of(net, config)
    else:  # spare the login node torch's import
        parameters = sum(math.prod(shape) for _, shape in weight_shapes(store.weights, spec.weights))
        size = ModelSize.counted(parameters, parameters, config)
    check_strategy(job.run, job.settings, spec.packing_obstacle, verdict)
    check_memory(job.run, job.settings, job.cluster, size, verdict)
    for line in [*verdict.evidence["parallelism"], *verdict.evidence["memory"]]:
        log.info("%s.", line)
    for problem in verdict.problems:
        if problem.severity == "warning":
            log.warning("%s", problem)
    if verdict.errors:
        raise ConfigError(verdict.errors)
    write_text(files.model_check, "")
