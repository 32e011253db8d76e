"""Gets a model's weights and its tokenizer. They are apart so that each can be shared, or changed, alone."""

import logging

from workflow_lib.chat.templates import prepare_for_chat
from workflow_lib.models import fetching
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.sources import FetchTokenizerJob, FetchWeightsJob
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)


def fetch_weights(job: FetchWeightsJob, context: Context) -> None:
    layout, slug = context.layout, job.source.slug
    trained = Store.of_run(layout, job.source.name).model if job.source.is_run else None
    receipt = fetching.fetch_weights(job.source, layout.weights(slug).parent, layout.pin, trained)
    log.info("Fetched the weights of %s.", receipt)


def fetch_tokenizer(job: FetchTokenizerJob, context: Context) -> None:
    layout, slug = context.layout, job.source.slug
    target, pin = layout.tokenizer(slug).parent, layout.pin(job.source.origin)
    receipt = fetching.fetch_tokenizer(job.source, target, pin, prepare_for_chat)
    log.info("Fetched the tokenizer of %s.", receipt)
