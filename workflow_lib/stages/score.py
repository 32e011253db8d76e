"""Metrics and an analysis of the mistakes, from the predictions and the gold records."""

import heapq
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from workflow_lib.core.digests import digest_file, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text, list_visible_files
from workflow_lib.core.formatting import join_with_and
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.records import Record, format_location
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS_SUFFIX, RecordScore, Scorecard, SplitScores, sum_by_group
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.results import ScoreJob
from workflow_lib.stages.jobs.stamps import Stamp, stamp_path
from workflow_lib.stages.leaks import find_leaked_records, find_training_datasets
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import RunStore

NUM_WORST_RECORDS = 10

log = logging.getLogger(__name__)


def score(job: ScoreJob, context: JobContext) -> None:
    layout = context.layout
    run, store = layout.run(job.run), RunStore.for_run(layout, job.run)
    metrics: dict[str, dict[str, Any]] = {}
    analyses: dict[str, dict[str, Any]] = {}
    card, warnings = dict[str, SplitScores](), list[str]()
    _remove_stale_predictions(job, layout)
    trained_on, absent = find_training_datasets(
        layout, Provenance.read(run.model / PROVENANCE_FILE), job.drops_by_train_dataset
    )
    if absent and job.splits:
        warnings.append(
            f"all splits: leaks from {join_with_and(absent)} are not counted, since those shards are not here."
        )
    for split in job.splits:
        predictions, leaked = run.predictions(split.dataset, split.name), find_leaked_records(layout, split, trained_on)
        warnings += (f"{split}: {warning}" for warning in _split_warnings(job, split, layout, store, len(leaked)))
        scores, whole = _score_split(job, split, layout, store, predictions, set())
        card[str(split)] = whole.model_copy(update={"leaked": len(leaked)})
        metrics.setdefault(split.dataset, {})[split.name] = scores = scores | {"leaked": len(leaked)}
        if leaked and (rest := _score_without_leaks(job, split, layout, store, leaked)):
            scores["without_leaks"], card[f"{split}{WITHOUT_LEAKS_SUFFIX}"] = rest
        analyses.setdefault(split.dataset, {})[split.name] = _analyze_errors(job, split, layout)
    for name, found in card.items():
        log.info("%s on %s: %s %.4f", job.run, name, found.primary_metric, found.primary_value)
    for warning in warnings:
        log.warning("%s", warning)
    for path, content in ((run.analysis, analyses), (run.metrics, metrics)):
        atomic_write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
    stems = {run.predictions(split.dataset, split.name).stem for split in job.splits}
    predicted = [file for file in list_visible_files(run.predictions_dir) if file.stem in stems]
    files = [run.model / PROVENANCE_FILE, *predicted, run.metrics]
    Scorecard(
        run=job.run,
        splits=card,
        warnings=warnings,
        gold={str(split): _describe_gold(job, split, layout) for split in job.splits},
        files={str(file.relative_to(run.root)): digest_file(file) for file in files},
    ).write(store.scores_path(job.run))


def _score_split(
    job: ScoreJob, split: DatasetSplit, layout: ResultsLayout, store: RunStore, predictions: Path, left_out: set[int]
) -> tuple[dict[str, Any], SplitScores]:
    """Scores the split but for the records in `left_out`, which `predictions` must lack too."""
    scorer = job.task.scorer()

    def gold() -> Iterator[Record]:
        return (record for record in read_split(split.shard_dir(layout)) if record.index not in left_out)

    headline = scorer.headline(scores := scorer.score(gold(), predictions))
    shards = [shard.sha256 for shard in Manifest.read(split.manifest_path(layout)).shards]
    tokens = scorer.counts_tokens and [store.spec.tokenizer.files["tokenizer.json"], job.task.kind]
    return scores, SplitScores(
        headline=headline,
        lower_is_better=scorer.lower_is_better,
        exponential=scorer.exponential,
        basis=digest_value([shards, next(iter(headline)), tokens, *sorted(left_out)]),
        units=sum_by_group(scorer.terms(gold(), predictions)),
    )


def _score_without_leaks(
    job: ScoreJob, split: DatasetSplit, layout: ResultsLayout, store: RunStore, leaked: set[int]
) -> tuple[dict[str, Any], SplitScores] | None:
    """Returns None where no other record counts in the score."""
    gold, predictions = split.shard_dir(layout), layout.run(job.run).predictions(split.dataset, split.name)
    counted = {term.record.index for term in job.task.scorer().terms(read_split(gold), predictions) if term.weight}
    if len(leaked) == Manifest.read(split.manifest_path(layout)).samples or (counted and counted <= leaked):
        return None
    with predictions.open("rb") as lines, NamedTemporaryFile(dir=predictions.parent, prefix=".") as rest:
        rest.writelines(
            line for record, line in zip(read_split(gold), lines, strict=True) if record.index not in leaked
        )
        rest.flush()
        return _score_split(job, split, layout, store, Path(rest.name), leaked)


def _split_warnings(
    job: ScoreJob, split: DatasetSplit, layout: ResultsLayout, store: RunStore, leaked: int
) -> Iterator[str]:
    predictions = layout.run(job.run).predictions(split.dataset, split.name)
    try:
        yield from job.task.scorer().warnings(read_split(split.shard_dir(layout)), predictions, store.spec.head)
    except ShardlineError as error:
        raise ShardlineError(f"runs.{job.run} cannot be scored on {split}. {error}") from None
    if leaked:
        records = Manifest.read(split.manifest_path(layout)).samples
        yield f"{leaked:,} of its {records:,} records are also in the training data, which flatters its score."


def _describe_gold(job: ScoreJob, split: DatasetSplit, layout: ResultsLayout) -> dict[str, Any]:
    manifest = Manifest.read(split.manifest_path(layout)).model_dump(mode="json")
    return {"files": manifest["sources"], "shards": manifest["shards"], "settings": job.dataset_settings[split.dataset]}


def _remove_stale_predictions(job: ScoreJob, layout: ResultsLayout) -> None:
    """Deletes those of splits that the run is no longer scored on, which may be of an earlier model."""
    run = layout.run(job.run)
    current = {run.predictions(split.dataset, split.name) for split in job.splits}
    for output in set(list_visible_files(run.predictions_dir)) - current:
        if stamp := Stamp.read_for_output(output):  # a file with none is the user's
            for file in [*map(layout.from_portable_name, stamp.files), stamp_path(output)]:
                file.unlink(missing_ok=True)


def _analyze_errors(job: ScoreJob, split: DatasetSplit, layout: ResultsLayout) -> dict[str, Any]:
    scorer, gold = job.task.scorer(), split.shard_dir(layout)
    predictions = layout.run(job.run).predictions(split.dataset, split.name)
    files = [source.name for source in Manifest.read(split.manifest_path(layout)).sources]
    trained_on = (record for trained in job.train_splits for record in read_split(trained.shard_dir(layout)))
    analysis = {"files": files, **scorer.analyse(read_split(gold), predictions, trained_on)}
    if split.dataset in job.sensitive_datasets:
        analysis["examples"] = {}
    if not scorer.analysis_template:
        worst = _worst_records(scorer.terms(read_split(gold), predictions), scorer.lower_is_better)
        analysis["worst"] = [
            [format_location(files[r.file_index], r.line, r.item), value / weight] for r, value, weight in worst
        ]
    return analysis


def _worst_records(terms: Iterator[RecordScore], lower_is_better: bool) -> list[RecordScore]:
    take = heapq.nlargest if lower_is_better else heapq.nsmallest
    return take(NUM_WORST_RECORDS, (term for term in terms if term.weight), key=lambda term: term.value / term.weight)
