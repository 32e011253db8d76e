"""Metrics and an analysis of the mistakes, from the predictions and the gold records."""

import json
import logging
from typing import Any

from workflow_lib.core.files import write_text
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import ScoreJob

log = logging.getLogger(__name__)


def score(job: ScoreJob, context: Context) -> None:
    layout, scorer = context.layout, job.task.scorer()
    run = layout.run(job.run)
    metrics: dict[str, dict[str, Any]] = {}
    analyses: dict[str, dict[str, Any]] = {}
    for split in job.splits:
        gold, predictions = split.shards(layout), run.predictions(split.dataset, split.name)
        metrics.setdefault(split.dataset, {})[split.name] = scores = scorer.score(read_split(gold), predictions)
        trained_on = (record for trained in job.trained_on for record in read_split(trained.shards(layout)))
        analyses.setdefault(split.dataset, {})[split.name] = {
            "files": [source.name for source in Manifest.read(split.manifest(layout)).sources],
            **scorer.analyse(read_split(gold), predictions, trained_on),
        }
        log.info("%s on %s: %s %.4f", job.run, split, *next(iter(scorer.headline(scores).items())))
    for path, content in ((run.analysis, analyses), (run.metrics, metrics)):
        write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
