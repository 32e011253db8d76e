"""The `fetch_weights` stage. The first fetch of a hub revision pins its commit, for the tokenizer too."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workflow_lib.core.files import make_partial_path, remove_partials
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models import fetching
from workflow_lib.models.settings import ModelSource
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.sources import FetchWeightsJob
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def fetch_weights(job: FetchWeightsJob, context: JobContext) -> None:
    """Puts a base model under `results/models/`, from the hub, a local folder, a checkpoint or another run."""
    layout, folder = context.layout, context.layout.weights_metadata(job.source.slug).parent
    with _open_trained_model(job.source, layout, folder.with_name("export")) as trained_dir:
        metadata = fetching.fetch_weights(job.source, folder, layout.model_commit_file, trained_dir)
    log.info("Fetched the weights of %s.", metadata)


@contextmanager
def _open_trained_model(source: ModelSource, layout: ResultsLayout, scratch: Path) -> Iterator[Path | None]:
    """Yields the folder of another run's model, or of a checkpoint's export, or None for any other source."""
    if not source.is_checkpoint:
        yield RunStore.for_run(layout, source.name).model_dir if source.is_run else None
        return
    from workflow_lib.training.export import ModelExporter  # torch takes seconds to import

    remove_partials(scratch.parent)
    (folder := make_partial_path(scratch)).mkdir(parents=True)
    try:
        ModelExporter.for_checkpoint(Path(source.name)).write(folder)
        yield folder
    finally:
        shutil.rmtree(folder)
