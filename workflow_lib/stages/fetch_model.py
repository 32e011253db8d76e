"""Gets a model's weights and its tokenizer. They are apart so that each can be shared, or changed, alone."""

import logging

from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.models import fetching
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.sources import FetchTokenizerJob, FetchWeightsJob
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def fetch_weights(job: FetchWeightsJob, context: JobContext) -> None:
    layout, slug = context.layout, job.source.slug
    trained = RunStore.for_run(layout, job.source.name).model_dir if job.source.is_run else None
    receipt = fetching.fetch_weights(
        job.source, layout.weights_metadata(slug).parent, layout.model_commit_file, trained
    )
    log.info("Fetched the weights of %s.", receipt)


def fetch_tokenizer(job: FetchTokenizerJob, context: JobContext) -> None:
    layout, slug = context.layout, job.source.slug
    target, pin = layout.tokenizer_metadata(slug).parent, layout.model_commit_file(job.source.revision_slug)
    receipt = fetching.fetch_tokenizer(job.source, target, pin, setup_chat_template)
    log.info("Fetched the tokenizer of %s.", receipt)
