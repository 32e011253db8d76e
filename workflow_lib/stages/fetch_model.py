"""The `fetch_weights` and `fetch_tokenizer` stages. They are separate so that each can be shared or changed alone.

The first fetch of a hub revision also records its commit, to which later fetches are pinned.
"""

import logging

from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.models import fetching
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.sources import FetchTokenizerJob, FetchWeightsJob
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def fetch_weights(job: FetchWeightsJob, context: JobContext) -> None:
    """Puts a base model's config and weights under `results/models/`, from the hub, a local folder or another run."""
    layout, folder = context.layout, context.layout.weights_metadata(job.source.slug).parent
    trained_dir = RunStore.for_run(layout, job.source.name).model_dir if job.source.is_run else None
    metadata = fetching.fetch_weights(job.source, folder, layout.model_commit_file, trained_dir)
    log.info("Fetched the weights of %s.", metadata)


def fetch_tokenizer(job: FetchTokenizerJob, context: JobContext) -> None:
    """Puts a tokenizer under `results/models/`, with the run's added tokens and chat template."""
    folder = context.layout.tokenizer_metadata(job.source.slug).parent
    commit_file = context.layout.model_commit_file(job.source.revision_slug)
    metadata = fetching.fetch_tokenizer(job.source, folder, commit_file, setup_chat_template)
    log.info("Fetched the tokenizer of %s.", metadata)
