"""Jobs that predict with a trained model, score it, write its report and compare all runs.

In each job, `stage` names its Snakemake rule and the function that does the work, and `module` names the module of
`workflow_lib.stages` that has that function. `run` is the run's name in the config.

A change to one of a job's `inputs` reruns the job, while its `order_only_inputs` need only exist. The job also reruns
if one of its `undeclared_outputs` goes missing. Only the owner may read its `private_paths`.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from workflow_lib.batching.folds import OUT_OF_FOLD
from workflow_lib.batching.mixing import remove_size_limits
from workflow_lib.config.baselines import BaselineFile
from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import FrozenModel
from workflow_lib.inference.settings import InferencePrecision
from workflow_lib.stages.jobs.base import Job, no_rerun_field
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.inference import InferenceJob
from workflow_lib.stages.jobs.mixture import DataMixture
from workflow_lib.stages.jobs.runs import get_held_out_splits
from workflow_lib.stages.jobs.tokens import EncodingSpec
from workflow_lib.tasks.base import AnyTask
from workflow_lib.training.store import RunStore


class PredictJob(InferenceJob):
    """Writes the predictions of a run's final model for one held-out split."""

    stage = "predict"
    module = "predict"

    encoding: EncodingSpec
    mixture_index: int | None
    """The position of the split's dataset among those that the run trained on, if it is one of them."""
    fold_mixture: DataMixture | None
    """In a fold's run, the training data. `split` is then a train split, and only that fold of it is predicted."""
    sensitive: bool = no_rerun_field()
    """Whether the run, or one that it starts from, has a sensitive dataset."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str, dataset: str, split: str) -> Self:
        """Builds the job for one run and split."""
        settings = snapshot.config.runs[run]
        trained_on = settings.datasets_trained_on
        return cls(
            **cls._get_shared_fields(snapshot, run, dataset, split),
            encoding=EncodingSpec.for_run(snapshot.config, run),
            mixture_index=trained_on.index(dataset) if dataset in trained_on else None,
            fold_mixture=DataMixture.for_run(snapshot, run) if settings.data.fold else None,
            sensitive=bool(snapshot.config.sensitive_datasets(run)),
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's `model/` folder, and the manifests of the split's shards and tokens."""
        tokens = self.encoding.manifest_paths(layout, self.split)
        return [layout.run(self.run).model, self.split.manifest_path(layout), *tokens]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the JSON Lines file of the run's predictions for the split."""
        return [layout.run(self.run).predictions(self.split.dataset, self.split.name)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the predictions file, and any that the task wrote beside it with another suffix."""
        (output,) = self.outputs(layout)
        return [file for file in list_visible_files(output.parent) if file.stem == output.stem]

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """Makes all predictions private if any dataset is sensitive, since a model may repeat its training data."""
        return [layout.run(self.run).predictions_dir] if self.sensitive else []


class ScoreJob(Job):
    """Computes a run's metrics and error analysis on its held-out `splits`."""

    stage = "score"
    module = "score"

    run: str
    task: AnyTask
    splits: list[DatasetSplit]
    predicted_splits: list[DatasetSplit]
    """The same splits, or in a fold's run the train splits, of which only the pooled predictions are scored."""
    mixture: DataMixture
    """The data that the run trained on, with which the error analysis compares the held-out records."""
    calibration_splits: list[str]
    """The validation splits, each as `dataset/split`, on which the confidences are calibrated."""
    precision: InferencePrecision | None
    fold_runs: list[str]
    """The runs that `data.folds` has added, whose predictions are pooled."""
    drops_by_train_dataset: dict[str, bool]
    """Maps each training dataset of this run and its base runs to whether its duplicates or leaks are left out."""
    dataset_settings: dict[str, Any] = no_rerun_field()
    """The settings of the run's datasets by name. `audit --verify` needs them to read the held-out files."""
    sensitive_datasets: list[str]
    """The sensitive datasets of the run and its base runs, whose text the error analysis must not quote."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Builds the job that scores a run on all of its held-out splits."""
        config = snapshot.config
        trained_on = (name for base in config.run_lineage(run) for name in config.runs[base].datasets_trained_on)
        return cls(
            run=run,
            task=config.runs[run].task,
            drops_by_train_dataset={name: config.datasets[name].checks.drops_records for name in trained_on},
            dataset_settings=config.dump_resolved(run)["datasets"],
            splits=get_held_out_splits(snapshot, run),
            predicted_splits=[DatasetSplit.from_snapshot(snapshot, *names) for names in config.predicted_splits(run)],
            mixture=DataMixture.for_run(snapshot, run).model_copy(update={"folds": config.runs[run].data.folds}),
            calibration_splits=["/".join(split) for split in config.selection_splits(run)],
            precision=config.runs[run].inference.precision,
            fold_runs=config.fold_runs(run),
            sensitive_datasets=config.sensitive_datasets(run),
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the step log, each split's predictions, and the scored and training datasets' validation markers."""
        datasets = dict.fromkeys([*(split.dataset for split in self.splits), *self.drops_by_train_dataset])
        markers = map(layout.validation_marker, datasets)
        return [layout.run(self.run).step_log, *self.list_predictions(layout), *markers]

    def list_predictions(self, layout: ResultsLayout) -> list[Path]:
        """Returns the predictions of the run, and then those of its folds' runs."""
        own = [(self.run, split) for split in self.predicted_splits]
        folds = [(run, split) for run in self.fold_runs for split in self.mixture.splits]
        return [layout.run(run).predictions(split.dataset, split.name) for run, split in own + folds]

    def list_fold_outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the pooled predictions and the label issues, if the run is cross-validated."""
        run = layout.run(self.run)
        pooled = [run.predictions(split.dataset, OUT_OF_FOLD) for split in self.mixture.splits]
        return [*pooled, run.label_issues] if self.fold_runs else []

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's metrics file and its error analysis."""
        return [layout.run(self.run).metrics, layout.run(self.run).analysis]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the copy of the run's scores in the store, any calibration, and what a cross-validation adds."""
        scores, calibration = RunStore.for_run(layout, self.run).scores_path(self.run), layout.run(self.run).calibration
        return [scores, *filter(Path.exists, [calibration]), *self.list_fold_outputs(layout)]

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """Returns the predictions' folder, since this is the job that reruns when `sensitive` is set later."""
        return [layout.run(self.run).predictions_dir] if self.sensitive_datasets else []


class BaselineSplit(FrozenModel):
    """Ties a file of another system's predictions to the split that they are for."""

    split: DatasetSplit
    file: BaselineFile
    sha256: str
    label_map: dict[str, str | None]
    """The dataset's `label_map`, which renames the predicted types as it does the gold ones."""


class ScoreBaselineJob(Job):
    """Scores another system's predicted entities."""

    stage = "score_baseline"
    module = "baseline"

    baseline: str
    """The system's name under `baselines`."""
    splits: list[BaselineSplit]

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, baseline: str) -> Self:
        """Builds the job for all of the system's files."""
        splits = [
            BaselineSplit(
                split=DatasetSplit.from_snapshot(snapshot, dataset, split),
                file=file,
                sha256=snapshot.baseline_files[file.path],
                label_map=getattr(snapshot.config.datasets[dataset], "label_map", {}),
            )
            for dataset, files in snapshot.config.baselines[baseline].items()
            for split, file in files.items()
        ]
        return cls(baseline=baseline, splits=splits)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the validation marker of each dataset."""
        return list(dict.fromkeys(layout.validation_marker(each.split.dataset) for each in self.splits))

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the system's metrics and scorecard."""
        return [layout.baseline_metrics(self.baseline), layout.baseline_scorecard(self.baseline)]


class ReportJob(Job):
    """Writes the HTML report of one run."""

    stage = "report"
    module = "report"

    run: str
    task: AnyTask
    datasets: list[str]
    """The names of all datasets that the run trains or is scored on."""
    gallery_splits: list[DatasetSplit]
    """The splits whose media are shown as thumbnails: each dataset's last, or none for text or sensitive data."""
    sensitive_datasets: list[str]
    """The sensitive datasets of the run and its base runs, whose text the report does not quote."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        """Builds the job for a run, with galleries only if its task has media and no dataset is sensitive."""
        settings, sensitive = snapshot.config.runs[run], snapshot.config.sensitive_datasets(run)
        task, datasets, gallery = settings.task, settings.data.all_datasets, []
        # A model may repeat what it was trained on, so one sensitive dataset hides the galleries of all datasets.
        if task.modalities and not sensitive:
            splits = [*DataMixture.for_run(snapshot, run).splits, *get_held_out_splits(snapshot, run)]
            gallery = list({split.dataset: split for split in splits}.values())
        return cls(run=run, task=task, datasets=datasets, gallery_splits=gallery, sensitive_datasets=sensitive)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's metrics, error analysis, length statistics, step log, model and validation markers."""
        run, markers = layout.run(self.run), map(layout.validation_marker, self.datasets)
        return [run.metrics, run.analysis, run.lengths, run.step_log, run.model, *markers]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the run's HTML report."""
        return [layout.run(self.run).report]


class VariantRuns(FrozenModel):
    """Names the runs that differ only in their seed, and so form one row of a leaderboard."""

    name: str
    """The row's label: the variant's name in its sweep, or else its runs' names."""
    sweep: str | None
    """The name of the sweep (a set of variants that the config names together), or None if it is in none."""
    runs: list[str]
    ranking_splits: list[str]
    """The validation splits by which the variant is ranked, each as `dataset/split`."""
    unsized: str
    """A digest of the settings apart from the amounts of data. Variants that share it form a learning curve."""

    @classmethod
    def from_config(cls, config: Config, name: str, sweep: str | None, runs: list[str]) -> Self:
        """Returns the variant of `runs`, ranked by the first run's validation split, or else by its folds."""
        run = config.runs[runs[0]]
        splits = config.selection_splits(runs[0])
        if not splits and run.data.folds:
            splits = [(dataset, OUT_OF_FOLD) for dataset in run.data.train_datasets]
        data = run.data.model_copy(update={"datasets": remove_size_limits(run.data.datasets)})
        unsized = digest_value(run.model_copy(update={"data": data}).identity_key())
        ranking_splits = ["/".join(split) for split in splits]
        return cls(name=name, sweep=sweep, runs=runs, ranking_splits=ranking_splits, unsized=unsized)


class CompareJob(Job):
    """Writes the page, the CSV file and the LaTeX tables that compare all runs."""

    stage = "compare"
    module = "report"

    tasks: dict[str, AnyTask]
    """Maps each run to its task."""
    variants: list[VariantRuns]
    """The variants of every sweep, and then the other runs, grouped where they differ only in their seed."""
    baselines: list[str]

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot) -> Self:
        """Builds the job for all of the config's runs, which it groups into variants."""
        config, variants, runs_by_settings = snapshot.config, list[VariantRuns](), dict[str, list[str]]()
        for sweep, runs_by_variant in config.sweeps.items():
            variants += [VariantRuns.from_config(config, name, sweep, runs) for name, runs in runs_by_variant.items()]
        swept = {run for variant in variants for run in variant.runs}
        for name, run in config.runs.items():
            if name not in swept and not config.fold_parent(name):
                unseeded = run.model_copy(update={"training": run.training.model_copy(update={"seed": 0})})
                key = f"{unseeded.identity_key()}{config.held_out_splits(name)}{run.data.folds}"
                runs_by_settings.setdefault(key, []).append(name)
        variants += [VariantRuns.from_config(config, ", ".join(runs), None, runs) for runs in runs_by_settings.values()]
        tasks = {name: run.task for name, run in config.runs.items()}
        return cls(tasks=tasks, variants=variants, baselines=list(config.baselines))

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the HTML report of every run, and the metrics of every baseline."""
        return [*(layout.run(name).report for name in self.tasks), *map(layout.baseline_metrics, self.baselines)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the HTML page, the CSV files and the LaTeX file that compare the runs."""
        return [layout.report, layout.comparison_table("csv"), layout.breakdown_table, layout.comparison_table("tex")]
