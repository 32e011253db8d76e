"""Jobs that score runs and report on them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import FrozenModel
from workflow_lib.stages.jobs.base import Job, no_rerun_field
from workflow_lib.stages.jobs.data import DatasetSplit
from workflow_lib.stages.jobs.runs import DataMixture, get_held_out_splits
from workflow_lib.tasks.base import AnyTask
from workflow_lib.training.settings import ValidationSettings
from workflow_lib.training.store import RunStore


class ScoreJob(Job):
    stage = "score"
    module = "score"

    run: str
    task: AnyTask
    splits: list[DatasetSplit]
    train_splits: list[DatasetSplit]
    drops_by_train_dataset: dict[str, bool]
    """The training datasets of this run and of those that it builds on, and whether each drops records."""
    dataset_settings: dict[str, Any] = no_rerun_field()
    """The settings of the held-out datasets, which `audit --verify` needs to read their files."""
    sensitive_datasets: list[str]

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        config = snapshot.config
        seen = (name for each in config.run_lineage(run) for name in config.runs[each].datasets_trained_on)
        return cls(
            run=run,
            task=config.runs[run].task,
            drops_by_train_dataset={name: config.datasets[name].checks.drops_records for name in seen},
            dataset_settings=config.dump_resolved(run)["datasets"],
            splits=get_held_out_splits(snapshot, run),
            train_splits=DataMixture.for_run(snapshot, run).splits,
            sensitive_datasets=snapshot.config.sensitive_datasets(run),
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        run = layout.run(self.run)
        predictions = [run.predictions(split.dataset, split.name) for split in self.splits]
        datasets = dict.fromkeys([*(split.dataset for split in self.splits), *self.drops_by_train_dataset])
        return [run.step_log, *predictions, *map(layout.validation_marker, datasets)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).metrics, layout.run(self.run).analysis]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        return [RunStore.for_run(layout, self.run).scores_path(self.run)]

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """This job reruns when `sensitive` is set later, and so also covers the predictions that were made before."""
        return [layout.run(self.run).predictions_dir] if self.sensitive_datasets else []


class ReportJob(Job):
    stage = "report"
    module = "report"

    run: str
    task: AnyTask
    datasets: list[str]
    gallery_splits: list[DatasetSplit]
    sensitive_datasets: list[str]

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, run: str) -> Self:
        settings, sensitive = snapshot.config.runs[run], snapshot.config.sensitive_datasets(run)
        # A model may repeat what it was trained on, so one sensitive dataset hides the answers on all.
        has_pictures = settings.task.modalities and not sensitive
        splits = (
            [*DataMixture.for_run(snapshot, run).splits, *get_held_out_splits(snapshot, run)] if has_pictures else []
        )
        pictured = list({split.dataset: split for split in splits}.values())
        datasets = settings.data.all_datasets
        return cls(
            run=run, task=settings.task, datasets=datasets, gallery_splits=pictured, sensitive_datasets=sensitive
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        run = layout.run(self.run)
        stamps = map(layout.validation_marker, self.datasets)
        return [run.metrics, run.analysis, run.lengths, run.step_log, run.model, *stamps]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(self.run).report]


class VariantRuns(FrozenModel):
    """Runs that differ in their seed alone."""

    name: str
    sweep: str | None
    runs: list[str]
    ranking_split: str

    @classmethod
    def from_config(cls, config: Config, name: str, sweep: str | None, runs: list[str]) -> Self:
        validation = config.runs[runs[0]].validation or ValidationSettings()
        return cls(name=name, sweep=sweep, runs=runs, ranking_split=validation.split)


class CompareJob(Job):
    stage = "compare"
    module = "report"

    tasks: dict[str, AnyTask]
    variants: list[VariantRuns]

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot) -> Self:
        config = snapshot.config
        rows = [
            VariantRuns.from_config(config, name, sweep, runs)
            for sweep, each in config.sweeps.items()
            for name, runs in each.items()
        ]
        swept, alike = {run for row in rows for run in row.runs}, dict[str, list[str]]()
        for name, run in config.runs.items():
            if name not in swept:
                unseeded = run.model_copy(update={"training": run.training.model_copy(update={"seed": 0})})
                alike.setdefault(f"{unseeded.identity_key()}{config.held_out_splits(name)}", []).append(name)
        rows += [VariantRuns.from_config(config, ", ".join(runs), None, runs) for runs in alike.values()]
        return cls(tasks={name: run.task for name, run in config.runs.items()}, variants=rows)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.run(name).report for name in self.tasks]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.report, layout.comparison_table("csv"), layout.comparison_table("tex")]
