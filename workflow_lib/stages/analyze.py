"""Exact length statistics, and what the run's settings will make of them."""

import logging
from collections.abc import Iterator

from workflow_lib.batching.lengths import (
    Forecast,
    LengthAnalysis,
    Replay,
    SplitLengths,
    forecast_replay,
    forecast_strategies,
)
from workflow_lib.batching.plan import Corpus, make_plan
from workflow_lib.core.files import write_text
from workflow_lib.report.plots import lengths_plot
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import AnalyzeJob

WASTEFUL_PADDING = 0.3

log = logging.getLogger(__name__)


def analyze(job: AnalyzeJob, context: Context) -> None:
    layout, mixture = context.layout, job.mixture
    readers = [mixture.encoding.reader(layout, split) for split in [*mixture.splits, *job.held_out]]
    splits = [SplitLengths.of(r.cache.dataset, r.cache.split, r.lengths(), r.cache.counts) for r in readers]
    strategies, replay, steps = {}, {}, 0
    if mixture.splits:
        corpus = Corpus.of(readers[: len(mixture.splits)], mixture.weights)
        plan = make_plan(corpus, job.step_rule, job.seed, epochs=job.epochs, max_steps=job.max_steps)
        sizes = {split.dataset: size for split, size in zip(mixture.splits, corpus.sizes, strict=True)}
        replay, steps = forecast_replay(plan.order, sizes), plan.steps
        strategies = forecast_strategies(corpus, job.batching, job.seed)
    analysis = LengthAnalysis(
        cutoff_len=mixture.encoding.cutoff_len,
        strategy=job.batching.strategy,
        steps=steps,
        splits=splits,
        strategies=strategies,
        replay=replay,
        warnings=[
            *(warning for reader in readers for warning in job.task.data_warnings(reader)),
            *_warnings(splits, strategies.get(job.batching.strategy), replay),
        ],
    )
    write_text(layout.run(job.run).lengths_plot, lengths_plot(analysis))
    analysis.write(layout.run(job.run).lengths)
    for split in splits:
        facts = (f"{split.samples:,}", f"{split.tokens:,}", split.median, split.p99, split.max)
        log.info("%s/%s: %s samples, %s tokens; median %d, p99 %d, longest %d.", split.dataset, split.split, *facts)
    for warning in analysis.warnings:
        log.warning("%s", warning)


def _warnings(splits: list[SplitLengths], chosen: Forecast | None, replay: dict[str, Replay]) -> Iterator[str]:
    for split in splits:
        for what, count in split.counts.items():
            yield f"{split.dataset}/{split.split}: {what}: {count:,}."
    if chosen and chosen.padding > WASTEFUL_PADDING:
        yield f"{chosen.padding:.0%} of the computed tokens will be padding. `strategy: packed` has none."
    for dataset, seen in replay.items():
        if seen.unseen:
            yield f"{dataset}: {seen.unseen:,} samples are never trained on, given the run's length and weights."
