"""Jobs that score runs and report on them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import Snapshot
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import Frozen
from workflow_lib.stages.jobs.base import Job, no_rerun
from workflow_lib.stages.jobs.data import Split
from workflow_lib.stages.jobs.runs import Mixture, held_out_splits
from workflow_lib.tasks.base import AnyTask
from workflow_lib.training.settings import ValidationSettings
from workflow_lib.training.store import Store


class ScoreJob(Job):
    stage = "score"
    module = "score"

    run: str
    task: AnyTask
    splits: list[Split]
    trained_on: list[Split]
    seen: dict[str, bool]
    """The training datasets of this run and of those that it builds on, and whether each drops records."""
    datasets: dict[str, Any] = no_rerun()
    """The settings of the held-out datasets, which `audit --verify` needs to read their files."""
    sensitive: list[str]

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        config = snapshot.config
        seen = (name for each in config.line_of(run) for name in config.runs[each].trained_on)
        return cls(
            run=run,
            task=config.runs[run].task,
            seen={name: config.datasets[name].checks.drops for name in seen},
            datasets=config.resolved(run)["datasets"],
            splits=held_out_splits(snapshot, run),
            trained_on=Mixture.of(snapshot, run).splits,
            sensitive=snapshot.config.sensitive(run),
        )

    def inputs(self, layout: Layout) -> list[Path]:
        run = layout.run(self.run)
        predictions = [run.predictions(split.dataset, split.name) for split in self.splits]
        datasets = dict.fromkeys([*(split.dataset for split in self.splits), *self.seen])
        return [run.steps, *predictions, *map(layout.validation_stamp, datasets)]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).metrics, layout.run(self.run).analysis]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        return [Store.of_run(layout, self.run).scorecard(self.run)]

    def private_paths(self, layout: Layout) -> list[Path]:
        """This job reruns when `sensitive` is set later, and so also covers the predictions that were made before."""
        return [layout.run(self.run).predictions_folder] if self.sensitive else []


class ReportJob(Job):
    stage = "report"
    module = "report"

    run: str
    task: AnyTask
    datasets: list[str]
    pictured: list[Split]
    sensitive: list[str]

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        settings, sensitive = snapshot.config.runs[run], snapshot.config.sensitive(run)
        # A model may repeat what it was trained on, so one sensitive dataset hides the answers on all.
        has_pictures = settings.task.modalities and not sensitive
        splits = [*Mixture.of(snapshot, run).splits, *held_out_splits(snapshot, run)] if has_pictures else []
        pictured = list({split.dataset: split for split in splits}.values())
        datasets = settings.data.all_datasets
        return cls(run=run, task=settings.task, datasets=datasets, pictured=pictured, sensitive=sensitive)

    def inputs(self, layout: Layout) -> list[Path]:
        run = layout.run(self.run)
        stamps = map(layout.validation_stamp, self.datasets)
        return [run.metrics, run.analysis, run.lengths, run.steps, run.model, *stamps]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.run).report]


class VariantRuns(Frozen):
    """Runs that differ in their seed alone."""

    name: str
    sweep: str | None
    runs: list[str]
    ranked_on: str

    @classmethod
    def of(cls, config: Config, name: str, sweep: str | None, runs: list[str]) -> Self:
        validation = config.runs[runs[0]].validation or ValidationSettings()
        return cls(name=name, sweep=sweep, runs=runs, ranked_on=validation.split)


class CompareJob(Job):
    stage = "compare"
    module = "report"

    tasks: dict[str, AnyTask]
    rows: list[VariantRuns]

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        config = snapshot.config
        rows = [
            VariantRuns.of(config, name, sweep, runs)
            for sweep, each in config.sweeps.items()
            for name, runs in each.items()
        ]
        swept, alike = {run for row in rows for run in row.runs}, dict[str, list[str]]()
        for name, run in config.runs.items():
            if name not in swept:
                unseeded = run.model_copy(update={"training": run.training.model_copy(update={"seed": 0})})
                alike.setdefault(f"{unseeded.deciding_settings()}{config.held_out(name)}", []).append(name)
        rows += [VariantRuns.of(config, ", ".join(runs), None, runs) for runs in alike.values()]
        return cls(tasks={name: run.task for name, run in config.runs.items()}, rows=rows)

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.run(name).report for name in self.tasks]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.report, layout.table("csv"), layout.table("tex")]
