"""Runs the final model over one held-out split."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from workflow_lib.core.records import source_place
from workflow_lib.inference.predictor import Predictor, by_record
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.tokenizer import open_tokenizer
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.runs import PredictJob
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.assembly import build_model
from workflow_lib.training.store import Store
from workflow_lib.training.world import choose_device

log = logging.getLogger(__name__)


def predict(job: PredictJob, context: Context) -> None:
    layout, split = context.layout, job.split
    device = torch.device(choose_device(job.device, 1, context.on_cluster and job.allocation.gpus > 0))
    torch.set_num_threads(job.allocation.cpus if context.on_cluster else context.cpus)
    store, reader = Store.of_run(layout, job.run), job.encoding.reader(layout, split)
    reader.verify()
    learner, tokenizer = job.task.learner(store.spec.head), open_tokenizer(store.tokenizer)

    def run(model: TaskModel, baselines: list[Any] | None = None) -> Iterator[tuple[int, Any]]:
        return Predictor(learner, model, tokenizer, store.spec.tokenizer.pad_id, device).by_sample(reader, baselines)

    baselines = [result for _, result in run(build_model(store, packed=False))] if job.task.needs_baseline else None
    results = by_record(read_split(split.shards(layout)), run(learner.load_model(Pretrained(store.model)), baselines))
    path, files = layout.run(job.run).predictions(split.dataset, split.name), reader.cache.sources
    placed = ((each, source_place(files[each.file].name, each.line, each.item), own) for each, own in results)
    learner.write_predictions(placed, path)
    log.info("%s: predicted %s, into %s.", job.run, split, path)
