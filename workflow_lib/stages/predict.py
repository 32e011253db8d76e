"""Runs the final model over one held-out split."""

import logging

import torch

from workflow_lib.models.loading import Pretrained
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import PredictJob
from workflow_lib.training.inference import Predictor
from workflow_lib.training.store import Store
from workflow_lib.training.world import choose_device

log = logging.getLogger(__name__)


def predict(job: PredictJob, context: Context) -> None:
    layout, split = context.layout, job.split
    device = torch.device(choose_device(job.device, 1, context.on_cluster and job.allocation.gpus > 0))
    torch.set_num_threads(job.allocation.cpus if context.on_cluster else context.cpus)
    store, reader = Store.of_run(layout, job.run), job.encoding.reader(layout, split)
    reader.verify()
    learner = job.task.learner(store.spec.head)
    model = learner.load_model(Pretrained(store.model))
    results = Predictor(learner, model, store.spec.tokenizer.pad_id, device).by_record(reader)
    records = read_split(split.shards(layout))
    path = layout.run(job.run).predictions(split.dataset, split.name)
    learner.write_predictions(((record, *result) for record, result in zip(records, results, strict=True)), path)
    log.info("%s: predicted %s, into %s.", job.run, split, path)
