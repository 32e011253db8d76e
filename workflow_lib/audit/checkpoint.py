"""Finds the checkpoint that a user means, and what is left of the project that made it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.files import list_dir
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.scoring.scorecard import Scorecard
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import PartialRunSpec
from workflow_lib.training.store import RunStore

MIN_IDENTITY_PREFIX_LENGTH = 6


@dataclass(frozen=True)
class AuditedCheckpoint:
    name: str
    folder: Path
    provenance: Provenance
    project_dir: Path
    """What the paths in its config are relative to."""
    layout: ResultsLayout

    @classmethod
    def find(cls, name: str, layout: ResultsLayout) -> Self:
        """`name` is a run, an identity or its first digits, or the folder of a checkpoint or model."""
        folder = _resolve_checkpoint_dir(name, layout)
        return cls._from_folder(name, folder, Provenance.read(folder / PROVENANCE_FILE), Path.cwd(), layout)

    @classmethod
    def _from_folder(cls, name: str, folder: Path, made: Provenance, project: Path, layout: ResultsLayout) -> Self:
        """A project that has the training is preferred to the recorded one, since projects are moved and copied."""
        store, recorded = RunStore(layout.store_dir(made.identity)), Path(made.location.project)
        is_inside = any(path.resolve().is_relative_to(layout.root.resolve()) for path in (store.root, folder))
        is_ours = store.spec_path.exists() and (is_inside or layout.root.resolve() in store.registered_results_dirs())
        lies_there = folder.resolve().is_relative_to(recorded) and not folder.resolve().is_relative_to(project)
        if os.access(recorded, os.R_OK | os.X_OK) and (lies_there or not is_ours):
            project, layout = recorded, ResultsLayout(recorded / made.location.results, recorded / made.location.store)
        if (folder.resolve().parent / store.spec_path.name).exists():
            layout = ResultsLayout(layout.root, folder.resolve().parent.parent)
        return cls(name, folder.absolute(), made, project, layout.absolute())

    @property
    def store(self) -> RunStore:
        return RunStore(self.layout.store_dir(self.provenance.identity))

    def locate_ancestor(self, provenance: Provenance) -> Self:
        store = RunStore(self.layout.store_dir(provenance.identity))
        is_model = provenance.final and any(name.endswith(".safetensors") for name in provenance.files)
        folder = store.model_dir if is_model else store.root / f"step-{provenance.step}"
        if provenance.location == self.provenance.location:
            return replace(self, name=provenance.identity, folder=folder, provenance=provenance)
        return self._from_folder(provenance.identity, folder, provenance, self.project_dir, self.layout)

    def lineage(self) -> list[Self]:
        return [self, *map(self.locate_ancestor, list(self.provenance.lineage())[1:])]

    def load_scorecard(self) -> Scorecard | None:
        """Of the final model. Runs that differ only in how they predict share it, and each has its own scores."""
        model, cards = (
            self.store.model_dir / PROVENANCE_FILE,
            {path.stem: path for path in list_dir(self.store.scores_dir)},
        )
        if not model.exists() or Provenance.read(model).step != self.provenance.step:
            return None
        path = (
            cards.get(self.name)
            or cards.get(self.folder.parent.name)
            or cards.get(self.provenance.run)
            or next(iter(cards.values()), None)
        )
        return Scorecard.read(path) if path else None

    def display_path(self, path: Path) -> str:
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _resolve_checkpoint_dir(name: str, layout: ResultsLayout) -> Path:
    path, run = Path(name).expanduser(), layout.run(name)
    if path.is_file() and path.name == PROVENANCE_FILE:
        return path.parent
    for folder in (path, run.model, path / run.model.name):
        if (folder / PROVENANCE_FILE).is_file():
            return folder
    stores = [
        root
        for root in layout.list_store_dirs()
        if len(name) >= MIN_IDENTITY_PREFIX_LENGTH and root.name.startswith(name)
    ]
    store = RunStore.for_run_if_planned(layout, name) or RunStore(stores[0] if len(stores) == 1 else path)
    if store.spec_path.exists():
        if not store.is_finished and not store.checkpoint_steps():
            raise ShardlineError(f"'{name}' has no checkpoint yet. `shardline peek` shows what it will be fed.")
        return store.model_dir if store.is_finished else store.root / f"step-{store.checkpoint_steps()[-1]}"
    if path.is_dir():
        raise ShardlineError(f"{path} has no {PROVENANCE_FILE}. Name a run, or a `model` or `step-N` folder.")
    records = (RunStore(root).spec_path for root in layout.list_store_dirs())
    if earlier := [
        record.parent.name for record in records if record.exists() and PartialRunSpec.read(record).run == name
    ]:
        raise ShardlineError(
            f"'{name}' has no results now, but the store has trainings of it. Name one: {', '.join(earlier)}."
        )
    runs = [folder.name for folder in list_dir(layout.root / "runs")]
    hint = did_you_mean(name, runs) if runs else "Nothing has been trained there; name the config with --configfile."
    raise ShardlineError(f"'{name}' is no folder, and no run or identity in {layout.root}. {hint}")
