"""Defines the top level of the config, with the checks that involve more than one run or dataset.

A block is one section of the config, such as `training`. A run's base run is another run that its `model.name` names,
and whose trained model it starts from. A sweep is a run that stands for several runs with varied settings.
"""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from workflow_lib.batching.folds import OUT_OF_FOLD
from workflow_lib.batching.mixing import MixtureSpec, iter_leaf_datasets
from workflow_lib.config.baselines import BaselineFiles
from workflow_lib.config.cluster import ClusterSettings
from workflow_lib.config.dataset_groups import expand_dataset_groups
from workflow_lib.config.folds import name_fold_run
from workflow_lib.config.run_settings import ErrorsByKey, OneOrMore, RunSettings
from workflow_lib.config.sweeps import RunsByVariant
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.redaction import redact_settings
from workflow_lib.core.settings import Name, Settings, raise_validation_errors
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.formats.detection import ConfiguredDataset
from workflow_lib.formats.source_splits import find_validation_split
from workflow_lib.models.settings import ModelSource, TokenizerSource
from workflow_lib.training.settings import ValidationSettings
from workflow_lib.training.store import RunStore

DERIVED = "derived"
"""Marks a field that loading fills in, and that users do not write."""


class Config(Settings):
    """Holds a whole validated config, with its dataset groups and sweeps expanded."""

    datasets: dict[Name, ConfiguredDataset]
    """The raw data, by name."""
    groups: dict[Name, MixtureSpec] = Field(default_factory=dict)
    """Named mixtures of datasets, each written like a run's `data.datasets`. A run can then use the group's name."""
    runs: Annotated[dict[Name, RunSettings], BeforeValidator(lambda runs: runs or {})] = Field(default_factory=dict)
    """The trainings, by name. With no runs, the datasets are only converted and validated."""
    baselines: dict[Name, BaselineFiles] = Field(default_factory=dict)
    """Other systems' predicted entities, as `{NAME: {DATASET: {SPLIT: FILE}}}`. They are compared with the runs."""
    results: str = Field(default="results", pattern=r"^[^{}<>]+$")
    """The folder that all outputs are written to."""
    store: str | None = None
    """Where checkpoints are kept, such as a disk that is not purged. By default `store` in `results`."""
    mirror: str | None = None
    """A folder of files downloaded beforehand. A `url` source is copied from here if any file has its `sha256`."""
    plugins: OneOrMore[str] = Field(default_factory=list)
    """Modules that register formats, tasks or models. Installed entry points need not be listed."""
    tracking: OneOrMore[Literal["wandb", "mlflow"]] = Field(default_factory=list)
    """The trackers that get each run's config, curves and scores. Their own variables name the server and project."""
    cluster: ClusterSettings = ClusterSettings()
    """The SLURM cluster's settings. By default, the content of `slurm/cluster.yaml`."""
    sweeps: Annotated[dict[str, RunsByVariant], DERIVED] = Field(default_factory=dict)
    """The runs that each sweep was expanded into, by the name of the run that had the `sweep` block."""

    @model_validator(mode="before")
    @classmethod
    def _expand_groups(cls, config: Any) -> Any:
        return expand_dataset_groups(config)

    @model_validator(mode="after")
    def _check_runs(self) -> Self:
        problems: ErrorsByKey = {}
        for group, members in self.groups.items():
            if unknown := [name for name, _ in iter_leaf_datasets(members) if name not in self.datasets]:
                problems["groups", group] = self._unknown_dataset_message(unknown[-1])
        problems |= self._baseline_problems()
        run_by_identity: dict[str, str] = {}
        for name, run in self.runs.items():
            problems |= {("runs", name, "data", key): why for key, why in self._data_problems(run).items()}
            has_valid_data = ("runs", name, "data", "datasets") not in problems
            if run.validation and has_valid_data and not self.validation_splits(name):
                why = f"no training dataset has a held-out split '{run.validation.split}'. Add one, or name another."
                problems["runs", name, "validation", "split"] = why
            gpus, ranks = self.cluster.gpu_allocation(run.resources, run.parallel).gpus, run.parallel.ranks_per_node
            if gpus < ranks and {"cuda": True, "auto": gpus > 0, "cpu": False}[run.parallel.device]:
                why = f"each of a node's {ranks} ranks needs a GPU, but `gpus_per_node` is {gpus}. Make them agree."
                problems["runs", name, "parallel", "ranks_per_node"] = why
            if self.base_run(name) and not run.model.pretrained:
                problems["runs", name, "model", "pretrained"] = "would discard what the base run learns. Remove it."
            if run.model.name in self.sweeps:
                problems["runs", name, "model", "name"] = self._sweep_not_run_message(run.model.name)
            if self._has_base_run_cycle(name):
                problems["runs", name, "model", "name"] = "leads back to this run. Start it from a pretrained model."
            if (twin := run_by_identity.setdefault(run.identity_key(), name)) != name:
                problems["runs", name] = (
                    f"would train exactly what '{twin}' trains: placement and names do not change a result. "
                    "To train it twice, set `replica: 1` in its `training` block."
                )
        if problems:
            raise_validation_errors(problems)
        return self

    def _data_problems(self, run: RunSettings) -> dict[str, str]:
        problems = {}
        if unknown := [name for name in run.data.apply_to if name not in self.datasets]:
            problems["apply_to"] = self._unknown_dataset_message(unknown[0])
        for name in run.data.all_datasets:
            key = "datasets" if name in run.data.train_datasets else "evaluate_on"
            if name not in self.datasets:
                problems[key] = self._unknown_dataset_message(name)
            elif self.datasets[name].unlabelled:
                problems[key] = f"'{name}' is `unlabelled`, so it can only be listed under `apply_to`."
            elif name in run.datasets_trained_on:
                if TRAIN_SPLIT not in self.datasets[name].sources:
                    problems[key] = f"'{name}' has no `train` split. Add one, or list it under `evaluate_on`."
                if run.data.folds and OUT_OF_FOLD in self.datasets[name].sources:
                    problems["folds"] = f"makes the split `{OUT_OF_FOLD}`, which '{name}' has already. Rename that one."
            elif set(self.datasets[name].sources) == {TRAIN_SPLIT}:
                problems[key] = f"'{name}' has nothing to score. Give it a split other than `train`."
        return problems

    def _baseline_problems(self) -> ErrorsByKey:
        problems: ErrorsByKey = {}
        for name, datasets in self.baselines.items():
            if name in self.runs or name in self.sweeps:
                problems["baselines", name] = "is also the name of a run. Rename one."
            for dataset, files in datasets.items():
                if dataset not in self.datasets:
                    problems["baselines", name, dataset] = self._unknown_dataset_message(dataset)
                    continue
                held_out = [split for split in self.datasets[dataset].sources if split != TRAIN_SPLIT]
                for split in files.keys() - held_out:
                    why = f"is no held-out split of '{dataset}'. {did_you_mean(split, held_out)}"
                    problems["baselines", name, dataset, split] = why
        return problems

    def _unknown_dataset_message(self, name: str) -> str:
        return f"there is no dataset '{name}'. {did_you_mean(name, [*self.datasets, *self.groups])}"

    def _sweep_not_run_message(self, name: str) -> str:
        first, *_ = next(iter(self.sweeps[name].values()))
        return f"'{name}' is a sweep. Name one of its runs, such as '{first}'."

    @property
    def layout(self) -> ResultsLayout:
        """Returns the paths of this config's results."""
        return ResultsLayout.from_settings(self.results, self.store)

    def sweep_of(self, run: str) -> str | None:
        """Returns the name of the sweep that a run was expanded from, or None."""
        run = self.fold_parent(run) or run
        return next((name for name, sweep in self.sweeps.items() if any(run in runs for runs in sweep.values())), None)

    def fold_runs(self, run: str) -> list[str]:
        """Returns the runs that a run's `data.folds` has added, in the order of their folds."""
        data = self.runs[run].data
        return [] if data.fold else [name_fold_run(run, fold + 1) for fold in range(data.folds or 0)]

    def fold_parent(self, run: str) -> str | None:
        """Returns the run whose `data.folds` has added this one, or None."""
        parent = run.rpartition(".")[0]
        return parent if parent in self.runs and run in self.fold_runs(parent) else None

    def run_lineage(self, run: str) -> list[str]:
        """Returns the chain of runs that `run` starts from, oldest first, and then `run` itself."""
        base = self.base_run(run)
        return [*(self.run_lineage(base) if base else []), run]

    def sensitive_datasets(self, run: str) -> list[str]:
        """Returns the datasets marked `sensitive` among those of the run and of the runs that it starts from."""
        names = (name for ancestor in self.run_lineage(run) for name in self.runs[ancestor].data.all_datasets)
        return [name for name in dict.fromkeys(names) if self.datasets[name].sensitive]

    @cached_property
    def training_owner_by_run(self) -> dict[str, str]:
        """Maps each run to the first run in the config with the same `training_key`, which is usually the run itself.

        A run's `train` job waits for its owner's, so that a training that they share is done only once.
        """
        first: dict[str, str] = {}
        return {name: first.setdefault(run.training_key(), name) for name, run in self.runs.items()}

    def _has_base_run_cycle(self, run: str) -> bool:
        chain = [run]
        while (base := self.base_run(chain[-1])) and base not in chain:
            chain.append(base)
        return base == run

    def base_run(self, run: str) -> str | None:
        """Returns the other run whose model `run` starts from, or None."""
        name = self.runs[run].model.name
        return name if name in self.runs and name not in (run, self.fold_parent(run)) else None

    def weights_source(self, run: str) -> ModelSource:
        """Returns where a run's starting weights come from: a hub model, a folder or another run."""
        model = self.runs[run].model
        is_run = self.base_run(run) is not None
        fields = model.model_dump(include={"name", "revision", "pretrained"})
        return ModelSource(**fields, is_run=is_run, vision=self.runs[run].task.vision_source)

    def tokenizer_source(self, run: str) -> TokenizerSource:
        """Returns where a run's tokenizer comes from.

        A run that starts from another run uses that run's source, so that encoding need not wait for its training.
        """
        model, base = self.runs[run].model, self.base_run(run)
        if model.tokenizer:
            source = TokenizerSource(name=model.tokenizer)
        elif self.weights_source(run).is_checkpoint:
            source = TokenizerSource(name=str(RunStore(Path(model.name).resolve().parent).tokenizer_dir))
        else:
            source = self.tokenizer_source(base) if base else TokenizerSource(name=model.name, revision=model.revision)
        return source.with_extension(model, self.runs[run].task.chats)

    def validation_splits(self, run: str) -> list[tuple[str, str]]:
        """Returns each (dataset, split) that a run is scored on while it trains."""
        settings = self.runs[run]
        if not settings.validation or (split := settings.validation.split) == TRAIN_SPLIT:
            return []
        return self.find_splits(settings.datasets_trained_on, split)

    def selection_splits(self, run: str) -> list[tuple[str, str]]:
        """Returns each scored (dataset, split) that choices may be made on, such as a ranking or a calibration."""
        settings = self.runs[run]
        return self.find_splits(settings.data.all_datasets, (settings.validation or ValidationSettings()).split)

    def find_splits(self, datasets: list[str], split: str) -> list[tuple[str, str]]:
        """Returns the split of each dataset that has it. A split such as `dev` stands in for a missing `validation`."""
        found = ((name, find_validation_split(split, self.datasets[name].sources)) for name in datasets)
        return [(name, split) for name, split in found if split]

    def get_run(self, name: str) -> RunSettings:
        """Returns a run's settings. Raises `ShardlineError`, with a suggestion, for an unknown run or a sweep."""
        if name in self.sweeps:
            raise ShardlineError(self._sweep_not_run_message(name))
        if name not in self.runs:
            raise ShardlineError(f"There is no run '{name}' in the config. {did_you_mean(name, self.runs)}")
        return self.runs[name]

    def dump_resolved(self, run: str) -> dict[str, Any]:
        """Returns a standalone config for a run and its base runs, with all defaults and no credentials."""
        lineage = self.run_lineage(run)
        names = {name for ancestor in lineage for name in self.runs[ancestor].data.all_datasets}
        parts = {"datasets": names, "runs": set(lineage), "plugins": True}
        unrelated = {"sweep": True, "data": {"apply_to"}}
        dumped = self.model_dump(mode="json", include=parts, exclude={"runs": {"__all__": unrelated}})  # type: ignore[arg-type]
        return dict(redact_settings(dumped))

    def held_out_splits(self, run: str) -> list[tuple[str, str]]:
        """Returns each (dataset, split) that a run's final model is scored on: all but `train`, or none for a fold."""
        names = [] if self.runs[run].data.fold else self.runs[run].data.all_datasets
        return [(name, split) for name in names for split in self.datasets[name].sources if split != TRAIN_SPLIT]

    def predicted_splits(self, run: str) -> list[tuple[str, str]]:
        """Returns the `held_out_splits`, or for a fold's run the train splits, of which it predicts that fold."""
        data = self.runs[run].data
        return [(name, TRAIN_SPLIT) for name in data.train_datasets] if data.fold else self.held_out_splits(run)
