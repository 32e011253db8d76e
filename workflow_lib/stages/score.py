"""The `score` stage: metrics and an error analysis, from a run's predictions and the gold records."""

import json
import logging
from pathlib import Path
from typing import Any

from workflow_lib.batching.folds import OUT_OF_FOLD
from workflow_lib.core.digests import digest_file
from workflow_lib.core.files import atomic_write_text, list_visible_files, private_umask
from workflow_lib.core.formatting import format_score, join_with_and
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.scoring.calibration import Calibration
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS_SUFFIX, Scorecard, SplitScores
from workflow_lib.stages.evaluations import PooledEvaluation, SplitEvaluation
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.results import ScoreJob
from workflow_lib.stages.jobs.stamps import Stamp, stamp_path
from workflow_lib.stages.leaks import find_leaked_records, find_training_datasets
from workflow_lib.stages.out_of_fold import write_label_issues
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def score(job: ScoreJob, context: JobContext) -> None:
    """Writes the run's metrics.json and analysis.json, and its scorecard in the store, the folder of its training.

    The scorecard has what the comparison of runs and `audit` need. A split that shares records with the training data
    is scored twice: whole, and without those leaked records. Predictions for splits that the run is no longer scored on
    are deleted. With `data.folds`, the folds' predictions are pooled and scored too. A task with confidences also gets
    its calibration.
    """
    layout = context.layout
    run, store = layout.run(job.run), RunStore.for_run(layout, job.run)
    metrics, analyses = dict[str, dict[str, Any]](), dict[str, dict[str, Any]]()
    split_scores, gold, warnings = dict[str, SplitScores](), {}, list[str]()
    current = {run.predictions(split.dataset, split.name) for split in job.predicted_splits}
    _remove_predictions(set(list_visible_files(run.predictions_dir)) - current, layout)
    run.label_issues.unlink(missing_ok=True)
    provenance = Provenance.read(provenance_path := run.model / PROVENANCE_FILE)
    trained_on, missing = find_training_datasets(layout, provenance, job.drops_by_train_dataset)
    if missing and (job.splits or job.fold_runs):
        warnings.append(f"all splits: leaks from {join_with_and(missing)} are not counted, as the shards are not here.")
    held_out = [SplitEvaluation(job, split, layout, store) for split in job.splits]
    folds = job.mixture.assign_folds(layout) if job.fold_runs else {}
    train_splits = job.mixture.splits if folds else []
    pooled = [PooledEvaluation(job, split, layout, store, folds[split.dataset]) for split in train_splits]
    for evaluation in [*pooled, *held_out]:
        split, name = evaluation.split, f"{evaluation.split.dataset}/{evaluation.name}"
        # Of the training data, a fold's run has seen only what the runs that it starts from trained on.
        seen = find_training_datasets(layout, provenance, {})[0] if evaluation in pooled else trained_on
        leaked = find_leaked_records(layout, split, seen)
        leaked = leaked & folds[split.dataset].keys() if evaluation in pooled else leaked
        warnings += (f"{name}: {warning}" for warning in evaluation.iter_warnings(len(leaked)))
        split_metrics, scores = evaluation.compute_scores(evaluation.predictions)
        split_scores[name] = scores.model_copy(update={"leaked": len(leaked)})
        metrics.setdefault(split.dataset, {})[evaluation.name] = split_metrics = split_metrics | {"leaked": len(leaked)}
        if leaked and (without_leaks := evaluation.compute_scores_without(leaked)):
            split_metrics["without_leaks"], split_scores[f"{name}{WITHOUT_LEAKS_SUFFIX}"] = without_leaks
        analyses.setdefault(split.dataset, {})[evaluation.name] = evaluation.analyze_errors()
    for evaluation in held_out:
        manifest, settings = evaluation.manifest.model_dump(mode="json"), job.dataset_settings[evaluation.split.dataset]
        gold[str(evaluation.split)] = {"files": manifest["sources"], "shards": manifest["shards"], "settings": settings}
    for each in pooled:
        metrics[each.split.dataset][OUT_OF_FOLD]["folds"] = each.score_each_fold()
        current.add(each.predictions)
    if pooled:
        with private_umask(bool(job.sensitive_datasets)):
            write_label_issues((issue for each in pooled for issue in each.iter_label_issues()), run.label_issues)
    if job.precision and job.precision != store.spec.training.precision and split_scores:
        warnings.append(f"all splits: predicted in {job.precision}, as `inference.precision` says.")
    _write_calibration(job, held_out, provenance, metrics, run.calibration)
    for name, scores in split_scores.items():
        value = format_score(scores.primary_metric, scores.primary_value)
        log.info("%s on %s: %s %s", job.run, name, scores.primary_metric, value)
    for warning in warnings:
        log.warning("%s", warning)
    for path, content in ((run.analysis, analyses), (run.metrics, metrics)):
        atomic_write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
    stems = {path.stem for path in current}
    predicted = [file for file in list_visible_files(run.predictions_dir) if file.stem in stems]
    files = {str(file.relative_to(run.root)): digest_file(file) for file in [provenance_path, *predicted, run.metrics]}
    scorecard = Scorecard(run=job.run, splits=split_scores, warnings=warnings, gold=gold, files=files)
    scorecard.write(store.scores_path(job.run))


def _write_calibration(
    job: ScoreJob, held_out: list[SplitEvaluation], provenance: Provenance, metrics: dict[str, Any], path: Path
) -> None:
    """Fits the confidences on the validation splits, and adds each split's `calibration_error` to `metrics`."""
    judged = {str(each.split): each.judge_predictions() for each in held_out if job.task.has_confidences}
    fitted_on = [split for split in job.calibration_splits if split in judged]
    if not (calibration := Calibration.fit(judged, fitted_on, provenance.identity, provenance.step)):
        path.unlink(missing_ok=True)
        return
    calibration.write(path)
    for split in (each.split for each in held_out):
        metrics[split.dataset][split.name]["calibration_error"] = calibration.splits[str(split)].error


def _remove_predictions(outputs: set[Path], layout: ResultsLayout) -> None:
    """Deletes the predictions for splits that the run is no longer scored on, which may be an earlier model's."""
    for output in outputs:
        if stamp := Stamp.read_for_output(output):  # a file without a stamp is the user's
            for file in [*map(layout.from_portable_name, stamp.files), stamp_path(output)]:
                file.unlink(missing_ok=True)
        elif output.name.endswith(f".{OUT_OF_FOLD}.jsonl"):
            output.unlink()
