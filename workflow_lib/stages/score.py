"""The `score` stage: metrics and an error analysis, from a run's predictions and the gold records."""

import heapq
import json
import logging
from collections.abc import Collection, Iterator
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
from workflow_lib.scoring.scorecard import WITHOUT_LEAKS_SUFFIX, Scorecard, SplitScores, sum_by_group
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
"""How many of a split's worst-scoring records the error analysis lists."""

log = logging.getLogger(__name__)


def score(job: ScoreJob, context: JobContext) -> None:
    """Writes the run's metrics.json and analysis.json, and its scorecard in the store, the folder of its training.

    The scorecard has what the comparison of runs and `audit` need. A split that shares records with the training data
    is scored twice: whole, and without those leaked records. Predictions for splits that the run is no longer scored on
    are deleted.
    """
    layout = context.layout
    run, store = layout.run(job.run), RunStore.for_run(layout, job.run)
    metrics, analyses = dict[str, dict[str, Any]](), dict[str, dict[str, Any]]()
    split_scores, gold, warnings = dict[str, SplitScores](), {}, list[str]()
    current = {run.predictions(split.dataset, split.name) for split in job.splits}
    _remove_predictions(set(list_visible_files(run.predictions_dir)) - current, layout)
    provenance_path = run.model / PROVENANCE_FILE
    trained_on, missing = find_training_datasets(layout, Provenance.read(provenance_path), job.drops_by_train_dataset)
    if missing and job.splits:
        warnings.append(f"all splits: leaks from {join_with_and(missing)} are not counted, as the shards are not here.")
    for split in job.splits:
        evaluation, leaked = _SplitEvaluation(job, split, layout, store), find_leaked_records(layout, split, trained_on)
        warnings += (f"{split}: {warning}" for warning in evaluation.iter_warnings(len(leaked)))
        split_metrics, scores = evaluation.compute_scores(evaluation.predictions)
        split_scores[str(split)] = scores.model_copy(update={"leaked": len(leaked)})
        metrics.setdefault(split.dataset, {})[split.name] = split_metrics = split_metrics | {"leaked": len(leaked)}
        if leaked and (without_leaks := evaluation.compute_scores_without(leaked)):
            split_metrics["without_leaks"], split_scores[f"{split}{WITHOUT_LEAKS_SUFFIX}"] = without_leaks
        analyses.setdefault(split.dataset, {})[split.name] = evaluation.analyze_errors()
        manifest, settings = evaluation.manifest.model_dump(mode="json"), job.dataset_settings[split.dataset]
        gold[str(split)] = {"files": manifest["sources"], "shards": manifest["shards"], "settings": settings}
    for name, scores in split_scores.items():
        log.info("%s on %s: %s %.4f", job.run, name, scores.primary_metric, scores.primary_value)
    for warning in warnings:
        log.warning("%s", warning)
    for path, content in ((run.analysis, analyses), (run.metrics, metrics)):
        atomic_write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
    stems = {path.stem for path in current}
    predicted = [file for file in list_visible_files(run.predictions_dir) if file.stem in stems]
    files = {str(file.relative_to(run.root)): digest_file(file) for file in [provenance_path, *predicted, run.metrics]}
    scorecard = Scorecard(run=job.run, splits=split_scores, warnings=warnings, gold=gold, files=files)
    scorecard.write(store.scores_path(job.run))


class _SplitEvaluation:
    """Compares a run's predictions for one held-out split with that split's gold records."""

    def __init__(self, job: ScoreJob, split: DatasetSplit, layout: ResultsLayout, store: RunStore) -> None:
        self._job, self._split, self._layout, self._spec = job, split, layout, store.spec
        self.manifest = Manifest.read(split.manifest_path(layout))
        self.predictions = layout.run(job.run).predictions(split.dataset, split.name)

    def _read_gold(self, excluded: Collection[int] = ()) -> Iterator[Record]:
        return (record for record in read_split(self._split.shard_dir(self._layout)) if record.index not in excluded)

    def compute_scores(self, predictions: Path, excluded: Collection[int] = ()) -> tuple[dict[str, Any], SplitScores]:
        """Returns the entries for metrics.json and the scorecard. `predictions` must lack the `excluded` records."""
        scorer = self._job.task.scorer()
        metrics = scorer.score(self._read_gold(excluded), predictions)
        headline, shards = scorer.headline(metrics), [shard.sha256 for shard in self.manifest.shards]
        tokens = scorer.counts_tokens and [self._spec.tokenizer.files["tokenizer.json"], self._job.task.kind]
        return metrics, SplitScores(
            headline=headline,
            lower_is_better=scorer.lower_is_better,
            exponential=scorer.exponential,
            basis=digest_value([shards, next(iter(headline)), tokens, *sorted(excluded)]),
            units=sum_by_group(scorer.terms(self._read_gold(excluded), predictions)),
        )

    def compute_scores_without(self, leaked: set[int]) -> tuple[dict[str, Any], SplitScores] | None:
        """Scores the split without the leaked records. Returns None if no other record counts in the score."""
        terms = self._job.task.scorer().terms(self._read_gold(), self.predictions)
        counted = {term.record.index for term in terms if term.weight}
        if len(leaked) == self.manifest.samples or (counted and counted <= leaked):
            return None
        with self.predictions.open("rb") as lines, NamedTemporaryFile(dir=self.predictions.parent, prefix=".") as rest:
            pairs = zip(self._read_gold(), lines, strict=True)
            rest.writelines(line for record, line in pairs if record.index not in leaked)
            rest.flush()
            return self.compute_scores(Path(rest.name), leaked)

    def iter_warnings(self, num_leaked: int) -> Iterator[str]:
        """Yields what a reader of the split's scores must know. Raises if the split cannot be scored at all."""
        try:
            yield from self._job.task.scorer().warnings(self._read_gold(), self.predictions, self._spec.head)
        except ShardlineError as error:
            raise ShardlineError(f"runs.{self._job.run} cannot be scored on {self._split}. {error}") from None
        if num_leaked:
            total = self.manifest.samples
            yield f"{num_leaked:,} of its {total:,} records are also in the training data, which inflates its score."

    def analyze_errors(self) -> dict[str, Any]:
        """Returns the split's entry for analysis.json. It quotes no example from a sensitive dataset."""
        job, scorer, files = self._job, self._job.task.scorer(), [source.name for source in self.manifest.sources]
        trained_on = (record for split in job.train_splits for record in read_split(split.shard_dir(self._layout)))
        analysis = {"files": files, **scorer.analyse(self._read_gold(), self.predictions, trained_on)}
        if self._split.dataset in job.sensitive_datasets:
            analysis["examples"] = {}
        if not scorer.analysis_template:
            terms = scorer.terms(self._read_gold(), self.predictions)
            means = ((record, value / weight) for record, value, weight in terms if weight)
            take = heapq.nlargest if scorer.lower_is_better else heapq.nsmallest
            worst = take(NUM_WORST_RECORDS, means, key=lambda pair: pair[1])
            analysis["worst"] = [[format_location(files[r.file_index], r.line, r.item), mean] for r, mean in worst]
        return analysis


def _remove_predictions(outputs: set[Path], layout: ResultsLayout) -> None:
    """Deletes the predictions for splits that the run is no longer scored on, which may be an earlier model's."""
    for output in outputs:
        if stamp := Stamp.read_for_output(output):  # a file without a stamp is the user's
            for file in [*map(layout.from_portable_name, stamp.files), stamp_path(output)]:
                file.unlink(missing_ok=True)
