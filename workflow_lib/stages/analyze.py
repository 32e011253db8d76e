"""The `analyze` stage: exact length statistics, forecasts for the run's settings, and warnings about its data."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from workflow_lib.batching import lengths
from workflow_lib.batching.diagnostics import DataDiagnostics, compute_diagnostics
from workflow_lib.batching.plan import CorpusIndex, Plan, make_plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.core.formatting import format_count
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.models.packable import describe_padding_fallback, explain_unpackable
from workflow_lib.models.settings import WeightsMetadata
from workflow_lib.report.plots import plot_lengths
from workflow_lib.scoring.entities import check_entity_types_overlap
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.stages.disk_forecast import forecast_disk_usage
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.runs import AnalyzeJob

PADDING_WARNING_THRESHOLD = 0.3
"""A warning is given if more than this fraction of the computed tokens will be padding."""
DIAGNOSTIC_THRESHOLDS = {"repeated": 0.02, "overlap": 0.02, "templated": 0.1}
"""Maps each fraction in `DataDiagnostics` to the value from which it gets a warning.

`repeated` is of training samples that repeat an earlier one, `overlap` of held-out samples that are found in the
training data, and `templated` of the trained text that is phrases shared by many samples.
"""
OVERSAMPLING_THRESHOLD = 1.5
"""A warning is given if a dataset's passes exceed this multiple of the passes over all the data, taken as 1 or more."""

log = logging.getLogger(__name__)


def analyze(job: AnalyzeJob, context: JobContext) -> None:
    """Writes the run's lengths.json and lengths.svg, and logs a summary with the warnings.

    It says so if the model cannot pack, and then forecasts the padded micro-batches that the run gets instead.

    Raises if the data cannot be used, as when a held-out split shares no entity type with the training data.
    """
    try:
        analysis = _analyze(job, context)
    except ShardlineError as error:
        raise ShardlineError(f"runs.{job.run}: {error}") from None
    paths = context.layout.run(job.run)
    atomic_write_text(paths.lengths_plot, plot_lengths(analysis))
    analysis.write(paths.lengths)
    for split in analysis.splits:
        stats = (f"{split.samples:,}", f"{split.tokens:,}", split.median, split.p99, split.max)
        log.info("%s/%s: %s samples, %s tokens; median %d, p99 %d, longest %d.", split.dataset, split.split, *stats)
    for name, exposure in analysis.replay.items() if len(analysis.replay) > 1 else ():
        figures = (100 * exposure.share, 100 * exposure.token_share, exposure.passes)
        log.info("%s is %.1f%% of the samples and %.1f%% of the tokens, in %.2f passes.", name, *figures)
    log.info("%s", analysis.disk)
    for warning in analysis.warnings:
        log.warning("%s", warning)


def _analyze(job: AnalyzeJob, context: JobContext) -> lengths.LengthAnalysis:
    mixture = job.mixture
    training = [mixture.encoding.open_reader(context.layout, split) for split in mixture.splits]
    held_out = [mixture.encoding.open_reader(context.layout, split) for split in job.held_out_splits]
    readers, splits = [*training, *held_out], [*mixture.splits, *job.held_out_splits]
    warnings = [warning for reader in readers for warning in _data_warnings(job, reader)]
    strategies, exposures, diagnostics, plan = {}, {}, {}, None
    # A change to a limit on micro-batches does not rerun this job, so no forecast may depend on one.
    batching = configured = job.batching.model_copy(update={"micro_batch_padding": None, "drop_last": False})
    if (unpackable_reason := _explain_unpackable(job, context, readers)) and configured.packed:
        log.info("%s: %s.", job.run, describe_padding_fallback(unpackable_reason))
        batching = configured.without_packing()
    if training:
        # `score` would refuse such a split too, but only after the training.
        train_types = job.task.rename_labels(label for reader in training for label in reader.cache.labels)
        for cache in (reader.cache for reader in held_out if job.task.reads == (TaggedText,)):
            check_entity_types_overlap(cache.labels, train_types, "those of the training data", cache.name)
        by_split = compute_diagnostics(training, held_out, job.task.own_tokens, job.task.trained_tokens)
        diagnostics = dict(zip(map(str, splits), by_split, strict=True))
        corpus = mixture.build_corpus(training, context.layout)
        plan = make_plan(corpus, job.step_rule, job.seed, job.length)
        compared = lengths.limit_corpus(corpus, plan)
        strategies = lengths.estimate_strategies(compared, configured, job.seed)
        if batching != configured:
            strategies[batching.strategy] = lengths.estimate_strategy(compared, batching, job.seed)
        sizes = {split.dataset: size for split, size in zip(mixture.splits, corpus.dataset_sizes, strict=True)}
        exposures = lengths.compute_exposure(plan, sizes)
        if (padding := strategies[batching.strategy].padding) > PADDING_WARNING_THRESHOLD:
            advice = "The default `strategy` has less." if unpackable_reason else "`strategy: packed` has none."
            warnings.append(f"{padding:.0%} of the computed tokens will be padding. {advice}")
        warnings += _plan_warnings(plan, corpus, exposures)
        warnings += (text for split in diagnostics for text in _diagnostic_warnings(split, diagnostics[split]))
    return lengths.LengthAnalysis(
        cutoff_len=mixture.encoding.cutoff_len,
        strategy=batching.strategy,
        steps=plan.num_steps if plan else 0,
        splits=list(map(lengths.SplitLengthStats.from_reader, readers)),
        strategies=strategies,
        replay=exposures,
        suspects=diagnostics,
        disk=forecast_disk_usage(job, context.layout, readers, plan),
        warnings=warnings,
    )


def _explain_unpackable(job: AnalyzeJob, context: JobContext, readers: Sequence[CacheReader]) -> str | None:
    config = WeightsMetadata.read(context.layout.weights_metadata(job.root_weights.slug)).config | job.overrides
    longest = max((reader.find_max_length() for reader in readers), default=0)
    return explain_unpackable(config, min(longest, job.mixture.encoding.cutoff_len))


def _data_warnings(job: AnalyzeJob, reader: CacheReader) -> Iterator[str]:
    yield from job.task.data_warnings(reader)
    yield from (f"{reader.cache.name}: {line}" for line in reader.cache.format_counts())


def _plan_warnings(plan: Plan, corpus: CorpusIndex, exposures: dict[str, lengths.DatasetExposure]) -> Iterator[str]:
    """Yields warnings about samples that the plan leaves out, and about datasets that it oversamples."""
    samples_per_epoch, sizes = sum(corpus.samples_per_epoch), corpus.dataset_sizes
    held_out = np.subtract(sizes, list(map(len, corpus.usable)) if corpus.usable else sizes).tolist()
    if len(plan.epoch_ends) and (num_dropped := samples_per_epoch - int(plan.step_bounds[plan.epoch_ends[0]])):
        dropped = format_count(num_dropped, "sample")
        yield f"`drop_last` leaves out {dropped} of the first epoch, and other samples of each later epoch."
    overall = len(plan.order) / len(plan.lengths)
    for (dataset, exposure), in_fold in zip(exposures.items(), held_out, strict=True):
        if exposure.unseen > in_fold:
            unseen = format_count(exposure.unseen - in_fold, "sample")
            yield f"{dataset}: {unseen} never trained on, given the run's length and mixture."
        if exposure.passes > OVERSAMPLING_THRESHOLD * max(overall, 1):
            passes = f"{dataset} is seen {exposure.passes:.1f} times, and the data as a whole {overall:.1f} times."
            yield f"{passes} Its loss will fall as it is memorised. Lower its weight, or cap it with `max_samples`."


def _diagnostic_warnings(split: str, diagnostics: DataDiagnostics) -> Iterator[str]:
    sentences = {
        "repeated": f"of the samples repeat earlier training samples, first {diagnostics.first}. "
        "`duplicates: drop` removes the repeats within a dataset",
        "templated": "of the trained text is phrases that many samples share, so the loss will fall early and fast",
        "overlap": f"of the samples are mostly found in the training data, first {diagnostics.first}. "
        "The split's scores will look too good",
    }
    for kind, sentence in sentences.items():
        if (fraction := getattr(diagnostics, kind) or 0) >= DIAGNOSTIC_THRESHOLDS[kind]:
            yield f"{split}: {fraction:.0%} {sentence}."
