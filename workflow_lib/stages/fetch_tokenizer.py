"""The `fetch_tokenizer` stage. The first fetch of a hub revision pins its commit, for the weights too."""

import logging

from workflow_lib.chat.templates import setup_chat_template
from workflow_lib.models import fetching
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.sources import FetchTokenizerJob

log = logging.getLogger(__name__)


def fetch_tokenizer(job: FetchTokenizerJob, context: JobContext) -> None:
    """Puts a tokenizer under `results/models/`, with the run's added tokens and chat template."""
    folder = context.layout.tokenizer_metadata(job.source.slug).parent
    commit_file = context.layout.model_commit_file(job.source.revision_slug)
    metadata = fetching.fetch_tokenizer(job.source, folder, commit_file, setup_chat_template)
    log.info("Fetched the tokenizer of %s.", metadata)
