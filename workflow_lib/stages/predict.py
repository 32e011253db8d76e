"""The `predict` stage: runs a run's final model over one held-out split, or over the fold that it left out."""

import logging

import torch

from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.records import format_location
from workflow_lib.inference.predictor import PADDED_BATCHING, Predictor, group_by_record
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.results import PredictJob
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.builders import ModelBuilder, defer_weights
from workflow_lib.training.distributed import resolve_device_type
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def predict(job: PredictJob, context: JobContext) -> None:
    """Writes the split's predictions. A task that needs a reference, such as DPO, first runs the base model."""
    layout, split = context.layout, job.split
    device = torch.device(resolve_device_type(job.device, 1, job.expects_gpu(context)))
    torch.set_num_threads(job.get_num_cpus(context))
    store, reader = RunStore.for_run(layout, job.run), job.encoding.open_reader(layout, split)
    reader.verify()
    task, only = job.task, None
    if job.mixture_index is not None:
        labels = {*store.spec.data[job.mixture_index].cache.labels, *reader.cache.labels}
        task = task.for_dataset(store.spec.head, labels)
    if mixture := job.fold_mixture:
        only = {index for index, fold in mixture.assign_folds(layout)[split.dataset].items() if fold == mixture.fold}
    learner, tokenizer = task.learner(store.spec.head), load_fast_tokenizer(store.tokenizer_dir)

    spec, host_bytes = store.spec, job.get_host_bytes(context)
    batching = spec.resolve_batching(job.batching)

    def build_predictor(model: TaskModel, batching: BatchingSettings = batching) -> Predictor:
        pad_id, precision = spec.tokenizer.pad_id, job.precision or spec.training.precision
        return Predictor(learner, model, tokenizer, pad_id, device, precision, batching, host_bytes)

    def load_model() -> TaskModel:
        return learner.load_model(defer_weights(ModelLoader(store.model_dir), job.task))

    if count := task.num_generated_examples:  # with a model of its own, since a packed one cannot generate
        encoder = task.encoder(EncoderSetup(tokenizer, spec.tokenizer, batching.cutoff_len))
        build_predictor(load_model(), PADDED_BATCHING).generate_examples(reader, encoder, count)
    references = None
    if job.task.needs_baseline:
        base = ModelBuilder.from_store(store, device)
        references = [out for _, out in build_predictor(base.build()).predict_split(reader, None, only)]
    outputs = build_predictor(load_model()).predict_split(reader, references, only)
    records = (record for record in read_split(split.shard_dir(layout)) if only is None or record.index in only)
    by_record = group_by_record(records, outputs)
    path, files = layout.run(job.run).predictions(split.dataset, split.name), reader.cache.sources
    located = ((rec, format_location(files[rec.file_index].name, rec.line, rec.item), out) for rec, out in by_record)
    learner.write_predictions(located, path)
    log.info("%s: predicted %s, into %s.", job.run, split, path)
