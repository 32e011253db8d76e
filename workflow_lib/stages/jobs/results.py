"""Jobs that score runs and report on them."""

from pathlib import Path
from typing import Self

from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import Snapshot
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import Frozen
from workflow_lib.stages.jobs.base import Job
from workflow_lib.stages.jobs.data import Split
from workflow_lib.stages.jobs.runs import Mixture, held_out_splits
from workflow_lib.tasks.base import AnyTask
from workflow_lib.training.settings import ValidationSettings


class ScoreJob(Job):
    stage = "score"
    module = "score"
    modules = ("stages/score.py", "scoring")

    run: str
    task: AnyTask
    splits: list[Split]
    trained_on: list[Split]
    sensitive: list[str]

    @classmethod
    def of(cls, snapshot: Snapshot, run: str) -> Self:
        return cls(
            run=run,
            task=snapshot.config.runs[run].task,
            splits=held_out_splits(snapshot, run),
            trained_on=Mixture.of(snapshot, run).splits,
            sensitive=snapshot.config.sensitive(run),
        )

    def inputs(self, layout: Layout) -> list[Path]:
        run = layout.run(self.run)
        predictions = [run.predictions(split.dataset, split.name) for split in self.splits]
        return [run.steps, *predictions, *(split.manifest(layout) for split in self.trained_on)]

    def selected_code(self) -> list[Path]:
        return self.task.code("score")


class ReportJob(Job):
    stage = "report"
    module = "report"
    modules = ("stages/report.py", "report", "audit/lineage.py")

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
    modules = ("stages/report.py", "report")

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
