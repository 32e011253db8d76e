"""The `predict` stage: runs a run's final model over one held-out split, or over the fold that it left out."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from workflow_lib.core.records import format_location
from workflow_lib.inference.predictor import Predictor, group_by_record
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.results import PredictJob
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.builders import ModelBuilder, defer_weights
from workflow_lib.training.distributed import resolve_device_type
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def predict(job: PredictJob, context: JobContext) -> None:
    """Writes the split's predictions. A task that needs a reference, such as DPO, first runs the base model."""
    layout, split = context.layout, job.split
    device = torch.device(resolve_device_type(job.device, 1, context.on_cluster and job.allocation.gpus > 0))
    torch.set_num_threads(job.allocation.cpus if context.on_cluster else context.num_cpus)
    store, reader = RunStore.for_run(layout, job.run), job.encoding.open_reader(layout, split)
    reader.verify()
    task, only = job.task, None
    if job.mixture_index is not None:
        labels = {*store.spec.data[job.mixture_index].cache.labels, *reader.cache.labels}
        task = task.for_dataset(store.spec.head, labels)
    if mixture := job.fold_mixture:
        only = {index for index, fold in mixture.assign_folds(layout)[split.dataset].items() if fold == mixture.fold}
    learner, tokenizer = task.learner(store.spec.head), load_fast_tokenizer(store.tokenizer_dir)

    spec, host_bytes = store.spec, job.allocation.memory_gb * 1e9 if context.on_cluster else None
    batching = spec.resolve_batching(job.batching)

    def run_model(model: TaskModel, references: list[Any] | None = None) -> Iterator[tuple[int, Any]]:
        pad_id, precision = spec.tokenizer.pad_id, spec.training.precision
        predictor = Predictor(learner, model, tokenizer, pad_id, device, precision, batching, host_bytes)
        return predictor.predict_split(reader, references, only)

    references = None
    if job.task.needs_baseline:
        references = [out for _, out in run_model(ModelBuilder.from_store(store, device).build())]
    outputs = run_model(learner.load_model(defer_weights(ModelLoader(store.model_dir), job.task)), references)
    records = (record for record in read_split(split.shard_dir(layout)) if only is None or record.index in only)
    by_record = group_by_record(records, outputs)
    path, files = layout.run(job.run).predictions(split.dataset, split.name), reader.cache.sources
    located = ((rec, format_location(files[rec.file_index].name, rec.line, rec.item), out) for rec, out in by_record)
    learner.write_predictions(located, path)
    log.info("%s: predicted %s, into %s.", job.run, split, path)
