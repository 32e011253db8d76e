"""Tries a run's module patterns and its way of splitting on the model, built without weights, before any queue."""

import logging

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import write_text
from workflow_lib.core.units import plural
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import CheckModelJob
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)


def check_model(job: CheckModelJob, context: Context) -> None:
    store = Store.of_run(context.layout, job.run)
    training = store.spec.training
    if (
        job.module_settings or training.freeze or training.lora or store.spec.task.modalities
    ):  # otherwise, spare the login node torch's import
        from workflow_lib.training.assembly import hollow_model

        try:
            job.parallel.check_modules(net := hollow_model(store, job.parallel, packed=False).net)
        except ShardlineError as error:
            raise ShardlineError(f"runs.{job.run}.{error}") from None
        if (added := store.spec.tokenizer.added) and not next(net.get_input_embeddings().parameters()).requires_grad:
            log.warning(
                "runs.%s adds %s, such as a chat template's, but the embeddings are frozen and cannot learn them. "
                "Start from a model that has them, or do not freeze it.",
                job.run,
                plural(added, "token"),
            )
    write_text(context.layout.run(job.run).model_check, "")
