"""Metrics from the predictions and the gold records."""

import json
import logging
from typing import Any

from workflow_lib.core.files import write_text
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import ScoreJob

log = logging.getLogger(__name__)


def score(job: ScoreJob, context: Context) -> None:
    run, scorer = context.layout.run(job.run), job.task.scorer()
    metrics: dict[str, dict[str, Any]] = {}
    for split in job.splits:
        scores = scorer.score(read_split(split.shards(context.layout)), run.predictions(split.dataset, split.name))
        metrics.setdefault(split.dataset, {})[split.name] = scores
        log.info("%s on %s: %s %.4f", job.run, split, *next(iter(scorer.headline(scores).items())))
    write_text(run.metrics, json.dumps(metrics, indent=1, ensure_ascii=False) + "\n")
