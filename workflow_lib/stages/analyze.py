"""Exact length statistics, what the run's settings will make of them, and what could flatter its loss."""

import logging
from collections.abc import Iterator

from workflow_lib.batching.diagnostics import DataDiagnostics, compute_diagnostics
from workflow_lib.batching.lengths import (
    DatasetExposure,
    LengthAnalysis,
    SplitLengthStats,
    StrategyEstimate,
    compute_exposure,
    estimate_strategies,
)
from workflow_lib.batching.plan import Plan, make_plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.core.formatting import format_count
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.report.plots import plot_lengths
from workflow_lib.scoring.entities import check_entity_types_overlap
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.stages.disk_forecast import forecast_disk_usage
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.runs import AnalyzeJob

PADDING_WARNING_THRESHOLD = 0.3
DIAGNOSTIC_THRESHOLDS = {"repeated": 0.02, "overlap": 0.02, "templated": 0.1}
OVERSAMPLING_THRESHOLD = 1.5
"""Passes over one dataset, against those over the run's data as a whole."""

log = logging.getLogger(__name__)


def analyze(job: AnalyzeJob, context: JobContext) -> None:
    try:
        analysis = _analyze(job, context)
    except ShardlineError as error:
        raise ShardlineError(f"runs.{job.run}: {error}") from None
    files = context.layout.run(job.run)
    atomic_write_text(files.lengths_plot, plot_lengths(analysis))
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


def _analyze(job: AnalyzeJob, context: JobContext) -> LengthAnalysis:
    mixture = job.mixture
    training = [mixture.encoding.open_reader(context.layout, split) for split in mixture.splits]
    held_out = [mixture.encoding.open_reader(context.layout, split) for split in job.held_out_splits]
    readers, splits = [*training, *held_out], [*mixture.splits, *job.held_out_splits]
    strategies, replay, suspects, plan_warnings, steps, plan = {}, {}, {}, [], 0, None
    if training:
        _check_entity_types(job, training, held_out)
        corpus = mixture.build_corpus(training)
        plan = make_plan(corpus, job.step_rule, job.seed, epochs=job.epochs, max_steps=job.max_steps)
        sizes = {split.dataset: size for split, size in zip(mixture.splits, corpus.dataset_sizes, strict=True)}
        replay, steps = compute_exposure(plan, sizes), plan.num_steps
        strategies = estimate_strategies(corpus, job.batching, job.seed)
        suspects = dict(
            zip(map(str, splits), compute_diagnostics(training, held_out, job.task.trained_tokens), strict=True)
        )
        plan_warnings = list(
            _plan_warnings(plan, sum(corpus.samples_per_epoch), strategies[job.batching.strategy], replay)
        )
    return LengthAnalysis(
        cutoff_len=mixture.encoding.cutoff_len,
        strategy=job.batching.strategy,
        steps=steps,
        splits=list(map(SplitLengthStats.from_reader, readers)),
        strategies=strategies,
        replay=replay,
        suspects=suspects,
        disk=forecast_disk_usage(job, context.layout, readers, plan),
        warnings=[
            *(warning for reader in readers for warning in _data_warnings(job, reader)),
            *plan_warnings,
            *(warning for split, found in suspects.items() for warning in _diagnostic_warnings(split, found)),
        ],
    )


def _check_entity_types(job: AnalyzeJob, training: list[CacheReader], held_out: list[CacheReader]) -> None:
    """`score` would refuse such a split too, but only after the training."""
    known = {label for reader in training for label in reader.cache.labels}
    for cache in (reader.cache for reader in held_out if job.task.reads == (TaggedText,)):
        check_entity_types_overlap(cache.labels, known, "those of the training data", cache.name)


def _data_warnings(job: AnalyzeJob, reader: CacheReader) -> Iterator[str]:
    yield from job.task.data_warnings(reader)
    yield from (f"{reader.cache.name}: {line}" for line in reader.cache.format_counts())


def _plan_warnings(
    plan: Plan, per_epoch: int, chosen: StrategyEstimate, replay: dict[str, DatasetExposure]
) -> Iterator[str]:
    if chosen.padding > PADDING_WARNING_THRESHOLD:
        yield f"{chosen.padding:.0%} of the computed tokens will be padding. `strategy: packed` has none."
    if len(plan.epoch_ends) and (dropped := per_epoch - int(plan.step_bounds[plan.epoch_ends[0]])):
        yield f"`drop_last` leaves out {format_count(dropped, 'sample')} of the first epoch, and others of each later one."
    overall = len(plan.order) / len(plan.lengths)
    for dataset, seen in replay.items():
        if seen.unseen:
            yield f"{dataset}: {format_count(seen.unseen, 'sample')} never trained on, given the run's length and mixture."
        if seen.passes > OVERSAMPLING_THRESHOLD * max(overall, 1):
            yield (
                f"{dataset} is seen {seen.passes:.1f} times, and the data as a whole {overall:.1f} times. "
                "Its loss will fall as it is memorised. Lower its weight, or cap it with `max_samples`."
            )


def _diagnostic_warnings(split: str, found: DataDiagnostics) -> Iterator[str]:
    sentences = {
        "repeated": f"of the samples repeat earlier training samples, first {found.first}. `duplicates: drop` removes "
        "those within a dataset",
        "templated": "of the trained text is phrases that many samples share, so the loss will fall early and fast",
        "overlap": f"of the samples are mostly found in the training data, first {found.first}. "
        "Its scores will look too good",
    }
    for kind, sentence in sentences.items():
        if (share := getattr(found, kind) or 0) >= DIAGNOSTIC_THRESHOLDS[kind]:
            yield f"{split}: {share:.0%} {sentence}."
