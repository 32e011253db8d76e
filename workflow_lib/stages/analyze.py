"""Exact length statistics, what the run's settings will make of them, and what could flatter its loss."""

import logging
from collections.abc import Iterator

from workflow_lib.batching.diagnosis import Suspects, diagnose
from workflow_lib.batching.lengths import (
    Forecast,
    LengthAnalysis,
    Replay,
    SplitLengths,
    forecast_replay,
    forecast_strategies,
)
from workflow_lib.batching.plan import Plan, make_plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import write_text
from workflow_lib.core.tagged import TaggedText
from workflow_lib.core.units import plural
from workflow_lib.report.plots import lengths_plot
from workflow_lib.scoring.entities import check_types
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.stages.disk import forecast_disk
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.runs import AnalyzeJob

WASTEFUL_PADDING = 0.3
NOTABLE = {"repeated": 0.02, "overlap": 0.02, "templated": 0.1}
REPLAYED = 1.5
"""Passes over one dataset, against those over the run's data as a whole."""

log = logging.getLogger(__name__)


def analyze(job: AnalyzeJob, context: Context) -> None:
    try:
        analysis = _analyze(job, context)
    except ShardlineError as error:
        raise ShardlineError(f"runs.{job.run}: {error}") from None
    files = context.layout.run(job.run)
    write_text(files.lengths_plot, lengths_plot(analysis))
    analysis.write(files.lengths)
    for split in analysis.splits:
        facts = (f"{split.samples:,}", f"{split.tokens:,}", split.median, split.p99, split.max)
        log.info("%s/%s: %s samples, %s tokens; median %d, p99 %d, longest %d.", split.dataset, split.split, *facts)
    for name, seen in analysis.replay.items() if len(analysis.replay) > 1 else ():
        shares = (100 * seen.share, 100 * seen.token_share)
        log.info("%s is %.1f%% of the samples and %.1f%% of the tokens, in %.2f passes.", name, *shares, seen.passes)
    log.info("%s", analysis.disk)
    for warning in analysis.warnings:
        log.warning("%s", warning)


def _analyze(job: AnalyzeJob, context: Context) -> LengthAnalysis:
    mixture = job.mixture
    training = [mixture.encoding.reader(context.layout, split) for split in mixture.splits]
    held_out = [mixture.encoding.reader(context.layout, split) for split in job.held_out]
    readers, splits = [*training, *held_out], [*mixture.splits, *job.held_out]
    strategies, replay, suspects, plan_warnings, steps, plan = {}, {}, {}, [], 0, None
    if training:
        _check_types(job, training, held_out)
        corpus = mixture.corpus(training)
        plan = make_plan(corpus, job.step_rule, job.seed, epochs=job.epochs, max_steps=job.max_steps)
        sizes = {split.dataset: size for split, size in zip(mixture.splits, corpus.sizes, strict=True)}
        replay, steps = forecast_replay(plan, sizes), plan.steps
        strategies = forecast_strategies(corpus, job.batching, job.seed)
        suspects = dict(zip(map(str, splits), diagnose(training, held_out, job.task.trained_tokens), strict=True))
        plan_warnings = list(_plan_warnings(plan, sum(corpus.epoch), strategies[job.batching.strategy], replay))
    return LengthAnalysis(
        cutoff_len=mixture.encoding.cutoff_len,
        strategy=job.batching.strategy,
        steps=steps,
        splits=list(map(SplitLengths.of, readers)),
        strategies=strategies,
        replay=replay,
        suspects=suspects,
        disk=forecast_disk(job, context.layout, readers, plan),
        warnings=[
            *(warning for reader in readers for warning in _data_warnings(job, reader)),
            *plan_warnings,
            *(warning for split, found in suspects.items() for warning in _suspicions(split, found)),
        ],
    )


def _check_types(job: AnalyzeJob, training: list[CacheReader], held_out: list[CacheReader]) -> None:
    """`score` would refuse such a split too, but only after the training."""
    known = {label for reader in training for label in reader.cache.labels}
    for cache in (reader.cache for reader in held_out if job.task.reads == (TaggedText,)):
        check_types(cache.labels, known, "those of the training data", cache.name)


def _data_warnings(job: AnalyzeJob, reader: CacheReader) -> Iterator[str]:
    yield from job.task.data_warnings(reader)
    yield from (f"{reader.cache.name}: {line}" for line in reader.cache.notes())


def _plan_warnings(plan: Plan, per_epoch: int, chosen: Forecast, replay: dict[str, Replay]) -> Iterator[str]:
    if chosen.padding > WASTEFUL_PADDING:
        yield f"{chosen.padding:.0%} of the computed tokens will be padding. `strategy: packed` has none."
    if len(plan.epoch_ends) and (dropped := per_epoch - int(plan.step_bounds[plan.epoch_ends[0]])):
        yield f"`drop_last` leaves out {plural(dropped, 'sample')} of the first epoch, and others of each later one."
    overall = len(plan.order) / len(plan.lengths)
    for dataset, seen in replay.items():
        if seen.unseen:
            yield f"{dataset}: {plural(seen.unseen, 'sample')} never trained on, given the run's length and mixture."
        if seen.passes > REPLAYED * max(overall, 1):
            yield (
                f"{dataset} is seen {seen.passes:.1f} times, and the data as a whole {overall:.1f} times. "
                "Its loss will fall as it is memorised. Lower its weight, or cap it with `max_samples`."
            )


def _suspicions(split: str, found: Suspects) -> Iterator[str]:
    sentences = {
        "repeated": f"of the samples repeat earlier training samples, first {found.first}. `duplicates: drop` removes "
        "those within a dataset",
        "templated": "of the trained text is phrases that many samples share, so the loss will fall early and fast",
        "overlap": f"of the samples are mostly found in the training data, first {found.first}. "
        "Its scores will look too good",
    }
    for kind, sentence in sentences.items():
        if (share := getattr(found, kind) or 0) >= NOTABLE[kind]:
            yield f"{split}: {share:.0%} {sentence}."
