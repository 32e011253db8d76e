"""Runs the final model over one held-out split."""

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
from workflow_lib.stages.jobs.runs import PredictJob
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.builders import build_model
from workflow_lib.training.distributed import resolve_device_type
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def predict(job: PredictJob, context: JobContext) -> None:
    layout, split = context.layout, job.split
    device = torch.device(resolve_device_type(job.device, 1, context.on_cluster and job.allocation.gpus > 0))
    torch.set_num_threads(job.allocation.cpus if context.on_cluster else context.num_cpus)
    store, reader = RunStore.for_run(layout, job.run), job.encoding.open_reader(layout, split)
    reader.verify()
    learner, tokenizer = job.task.learner(store.spec.head), load_fast_tokenizer(store.tokenizer_dir)

    def run(model: TaskModel, baselines: list[Any] | None = None) -> Iterator[tuple[int, Any]]:
        return Predictor(learner, model, tokenizer, store.spec.tokenizer.pad_id, device).predict_split(
            reader, baselines
        )

    baselines = [result for _, result in run(build_model(store, packed=False))] if job.task.needs_baseline else None
    results = group_by_record(
        read_split(split.shard_dir(layout)), run(learner.load_model(ModelLoader(store.model_dir)), baselines)
    )
    path, files = layout.run(job.run).predictions(split.dataset, split.name), reader.cache.sources
    placed = ((each, format_location(files[each.file_index].name, each.line, each.item), own) for each, own in results)
    learner.write_predictions(placed, path)
    log.info("%s: predicted %s, into %s.", job.run, split, path)
