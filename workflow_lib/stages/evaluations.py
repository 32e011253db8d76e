"""Compares a run's predictions with the gold records of one split, for the `score` stage."""

import heapq
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev
from tempfile import NamedTemporaryFile
from typing import Any

from workflow_lib.batching.folds import OUT_OF_FOLD
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.records import Record, format_location
from workflow_lib.scoring.calibration import JudgedPredictions
from workflow_lib.scoring.label_issues import LabelIssue
from workflow_lib.scoring.scorecard import SplitScores, digest_basis, sum_by_group
from workflow_lib.shards.manifest import Manifest
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.results import ScoreJob
from workflow_lib.stages.out_of_fold import pool_predictions
from workflow_lib.training.store import RunStore

NUM_WORST_RECORDS = 10
"""How many of a split's worst-scoring records the error analysis lists."""


class SplitEvaluation:
    """Compares a run's predictions for one held-out split with that split's gold records."""

    def __init__(self, job: ScoreJob, split: DatasetSplit, layout: ResultsLayout, store: RunStore) -> None:
        self._job, self.split, self._layout, self._spec = job, split, layout, store.spec
        self.name, self.manifest = split.name, Manifest.read(split.manifest_path(layout))
        self.predictions = layout.run(job.run).predictions(split.dataset, split.name)
        self._num_records, self._train_splits = self.manifest.samples, job.mixture.splits

    def _read_gold(self, excluded: Collection[int] = ()) -> Iterator[Record]:
        return (record for record in read_split(self.split.shard_dir(self._layout)) if record.index not in excluded)

    def _digest_gold(self) -> list[str]:
        return [shard.sha256 for shard in self.manifest.shards]

    def compute_scores(self, predictions: Path, excluded: Collection[int] = ()) -> tuple[dict[str, Any], SplitScores]:
        """Returns the entries for metrics.json and the scorecard. `predictions` must lack the `excluded` records."""
        scorer = self._job.task.scorer()
        metrics = scorer.score(self._read_gold(excluded), predictions)
        headline = scorer.headline(metrics)
        tokens = scorer.counts_tokens and [self._spec.tokenizer.files["tokenizer.json"], self._job.task.kind]
        return metrics, SplitScores(
            headline=headline,
            lower_is_better=scorer.lower_is_better,
            exponential=scorer.exponential,
            basis=digest_basis(self._digest_gold(), next(iter(headline)), tokens, excluded),
            units=sum_by_group(scorer.terms(self._read_gold(excluded), predictions)),
        )

    def compute_scores_without(self, leaked: set[int]) -> tuple[dict[str, Any], SplitScores] | None:
        """Scores the split without the leaked records. Returns None if no other record counts in the score."""
        terms = self._job.task.scorer().terms(self._read_gold(), self.predictions)
        counted = {term.record.index for term in terms if term.weight}
        if len(leaked) == self._num_records or (counted and counted <= leaked):
            return None
        with self._copy_predictions(excluded=leaked) as rest:
            return self.compute_scores(rest, leaked)

    @contextmanager
    def _copy_predictions(self, excluded: Collection[int]) -> Iterator[Path]:
        with self.predictions.open("rb") as lines, NamedTemporaryFile(dir=self.predictions.parent, prefix=".") as rest:
            pairs = zip(self._read_gold(), lines, strict=True)
            rest.writelines(line for record, line in pairs if record.index not in excluded)
            rest.flush()
            yield Path(rest.name)

    def iter_warnings(self, num_leaked: int) -> Iterator[str]:
        """Yields what a reader of the split's scores must know. Raises if the split cannot be scored at all."""
        try:
            yield from self._job.task.scorer().warnings(self._read_gold(), self.predictions, self._spec.head)
        except ShardlineError as error:
            raise ShardlineError(f"runs.{self._job.run} cannot be scored on {self.split}. {error}") from None
        if num_leaked:
            total = self._num_records
            yield f"{num_leaked:,} of its {total:,} records are also in the training data, which inflates its score."

    def judge_predictions(self) -> JudgedPredictions:
        """Returns each prediction's confidence, and whether it is right."""
        return self._job.task.scorer().judge_predictions(self._read_gold(), self.predictions)

    def analyze_errors(self) -> dict[str, Any]:
        """Returns the split's entry for analysis.json. It quotes no example from a sensitive dataset."""
        job, scorer, files = self._job, self._job.task.scorer(), [source.name for source in self.manifest.sources]
        trained_on = (record for split in self._train_splits for record in read_split(split.shard_dir(self._layout)))
        analysis = {"files": files, **scorer.analyse(self._read_gold(), self.predictions, trained_on)}
        if self.split.dataset in job.sensitive_datasets:
            analysis["examples"] = {}
        if job.sensitive_datasets:  # a model may repeat its training data
            analysis.pop("replies", None)
        if not scorer.analysis_template:
            terms = scorer.terms(self._read_gold(), self.predictions)
            means = ((record, value / weight) for record, value, weight in terms if weight)
            take = heapq.nlargest if scorer.lower_is_better else heapq.nsmallest
            worst = take(NUM_WORST_RECORDS, means, key=lambda pair: pair[1])
            analysis["worst"] = [[format_location(files[r.file_index], r.line, r.item), mean] for r, mean in worst]
        return analysis


class PooledEvaluation(SplitEvaluation):
    """Pools the folds' predictions for a train split, and compares them with the records that have a fold."""

    def __init__(
        self, job: ScoreJob, split: DatasetSplit, layout: ResultsLayout, store: RunStore, folds: dict[int, int]
    ) -> None:
        super().__init__(job, split, layout, store)
        self.name, self.predictions = OUT_OF_FOLD, layout.run(job.run).predictions(split.dataset, OUT_OF_FOLD)
        self._folds, self._num_records, self._train_splits = folds, len(folds), []
        paths = [layout.run(run).predictions(split.dataset, split.name) for run in job.fold_runs]
        pool_predictions(paths, folds.values(), self.predictions)

    def _read_gold(self, excluded: Collection[int] = ()) -> Iterator[Record]:
        return (record for record in super()._read_gold(excluded) if record.index in self._folds)

    def _digest_gold(self) -> list[str]:
        return [*super()._digest_gold(), digest_value(list(self._folds))]

    def score_each_fold(self) -> dict[str, Any]:
        """Returns each fold's run, training and summary metrics, and those metrics' mean and standard deviation."""
        scorer, runs = self._job.task.scorer(), list[dict[str, Any]]()
        for fold, run in enumerate(self._job.fold_runs, start=1):
            others = {index for index, other in self._folds.items() if other != fold}
            with self._copy_predictions(excluded=others) as predictions:
                scores = scorer.headline(scorer.score(self._read_gold(others), predictions))
            identity = RunStore.for_run(self._layout, run).identity
            runs.append({"run": run, "identity": identity, "records": len(self._folds) - len(others), "scores": scores})
        by_metric = {name: [run["scores"][name] for run in runs] for name in runs[0]["scores"]}
        means, sds = ({name: compute(values) for name, values in by_metric.items()} for compute in (fmean, stdev))
        return {"runs": runs, "mean": means, "sd": sds}

    def iter_label_issues(self) -> Iterator[tuple[str, LabelIssue]]:
        """Yields each label that the predictions disagree with, after the name of its raw file."""
        issues = self._job.task.scorer().find_label_issues(self._read_gold(), self.predictions)
        return ((self.manifest.sources[issue.record.file_index].name, issue) for issue in issues)
