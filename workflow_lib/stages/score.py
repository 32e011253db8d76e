"""Metrics and an analysis of the mistakes, from the predictions and the gold records."""

import heapq
import json
import logging
from collections.abc import Iterator
from typing import Any

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import write_text
from workflow_lib.core.layout import Layout
from workflow_lib.core.records import source_place
from workflow_lib.scoring.scorecard import Scorecard, SplitScores, Term, units_of
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.data import Split
from workflow_lib.stages.jobs.results import ScoreJob
from workflow_lib.training.store import Store

WORST_RECORDS = 10

log = logging.getLogger(__name__)


def score(job: ScoreJob, context: Context) -> None:
    layout, scorer = context.layout, job.task.scorer()
    run, store = layout.run(job.run), Store.of_run(layout, job.run)
    metrics: dict[str, dict[str, Any]] = {}
    analyses: dict[str, dict[str, Any]] = {}
    card: dict[str, SplitScores] = {}
    for split in job.splits:
        gold, predictions = split.shards(layout), run.predictions(split.dataset, split.name)
        metrics.setdefault(split.dataset, {})[split.name] = scores = scorer.score(read_split(gold), predictions)
        analyses.setdefault(split.dataset, {})[split.name] = _analyse(job, split, layout)
        shards = [shard.sha256 for shard in Manifest.read(split.manifest(layout)).shards]
        tokens = scorer.counts_tokens and [store.spec.tokenizer.files["tokenizer.json"], job.task.kind]
        card[str(split)] = found = SplitScores(
            headline=(headline := scorer.headline(scores)),
            lower_is_better=scorer.lower_is_better,
            exponential=scorer.exponential,
            basis=digest_value([shards, next(iter(headline)), tokens]),
            units=units_of(scorer.terms(read_split(gold), predictions)),
        )
        log.info("%s on %s: %s %.4f", job.run, split, found.metric, found.main)
    Scorecard(splits=card).write(store.scorecard(job.run))
    for path, content in ((run.analysis, analyses), (run.metrics, metrics)):
        write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def _analyse(job: ScoreJob, split: Split, layout: Layout) -> dict[str, Any]:
    scorer, gold = job.task.scorer(), split.shards(layout)
    predictions = layout.run(job.run).predictions(split.dataset, split.name)
    files = [source.name for source in Manifest.read(split.manifest(layout)).sources]
    trained_on = (record for trained in job.trained_on for record in read_split(trained.shards(layout)))
    analysis = {"files": files, **scorer.analyse(read_split(gold), predictions, trained_on)}
    if split.dataset in job.sensitive:
        analysis["examples"] = {}
    if not scorer.analysis_template:
        worst = _worst(scorer.terms(read_split(gold), predictions), scorer.lower_is_better)
        analysis["worst"] = [
            [source_place(files[r.file], r.line, r.item), value / weight] for r, value, weight in worst
        ]
    return analysis


def _worst(terms: Iterator[Term], lower_is_better: bool) -> list[Term]:
    take = heapq.nlargest if lower_is_better else heapq.nsmallest
    return take(WORST_RECORDS, (term for term in terms if term.weight), key=lambda term: term.value / term.weight)
