"""Finds the checkpoint that a user means, and what is left of the project that made it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.core.files import children
from workflow_lib.core.layout import Layout
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.scoring.scorecard import Scorecard
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import RunOutline
from workflow_lib.training.store import Store

SHORTEST_PREFIX = 6


@dataclass(frozen=True)
class Subject:
    name: str
    folder: Path
    made: Provenance
    project: Path
    """What the paths in its config are relative to."""
    layout: Layout

    @classmethod
    def find(cls, name: str, layout: Layout) -> Self:
        """`name` is a run, an identity or its first digits, or the folder of a checkpoint or model."""
        folder = _folder_of(name, layout)
        return cls._at(name, folder, Provenance.read(folder / PROVENANCE), Path.cwd(), layout)

    @classmethod
    def _at(cls, name: str, folder: Path, made: Provenance, project: Path, layout: Layout) -> Self:
        """A project that has the training is preferred to the recorded one, since projects are moved and copied."""
        store, recorded = Store(layout.store(made.identity)), Path(made.location.project)
        is_inside = any(path.resolve().is_relative_to(layout.root.resolve()) for path in (store.root, folder))
        is_ours = store.record.exists() and (is_inside or layout.root.resolve() in store.planners())
        lies_there = folder.resolve().is_relative_to(recorded) and not folder.resolve().is_relative_to(project)
        if os.access(recorded, os.R_OK | os.X_OK) and (lies_there or not is_ours):
            project, layout = recorded, Layout(recorded / made.location.results, recorded / made.location.store)
        if (folder.resolve().parent / store.record.name).exists():
            layout = Layout(layout.root, folder.resolve().parent.parent)
        return cls(name, folder.absolute(), made, project, layout.absolute())

    @property
    def store(self) -> Store:
        return Store(self.layout.store(self.made.identity))

    def ancestor(self, made: Provenance) -> Self:
        store = Store(self.layout.store(made.identity))
        is_model = made.final and any(name.endswith(".safetensors") for name in made.files)
        folder = store.model if is_model else store.root / f"step-{made.step}"
        if made.location == self.made.location:
            return replace(self, name=made.identity, folder=folder, made=made)
        return self._at(made.identity, folder, made, self.project, self.layout)

    def lineage(self) -> list[Self]:
        return [self, *map(self.ancestor, list(self.made.lineage())[1:])]

    def scorecard(self) -> Scorecard | None:
        """Of the final model. Runs that differ only in how they predict share it, and each has its own scores."""
        model, cards = self.store.model / PROVENANCE, {path.stem: path for path in children(self.store.scores)}
        if not model.exists() or Provenance.read(model).step != self.made.step:
            return None
        path = (
            cards.get(self.name)
            or cards.get(self.folder.parent.name)
            or cards.get(self.made.run)
            or next(iter(cards.values()), None)
        )
        return Scorecard.read(path) if path else None

    def show(self, path: Path) -> str:
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _folder_of(name: str, layout: Layout) -> Path:
    path, run = Path(name).expanduser(), layout.run(name)
    if path.is_file() and path.name == PROVENANCE:
        return path.parent
    for folder in (path, run.model, path / run.model.name):
        if (folder / PROVENANCE).is_file():
            return folder
    stores = [root for root in layout.stores() if len(name) >= SHORTEST_PREFIX and root.name.startswith(name)]
    store = Store.planned(layout, name) or Store(stores[0] if len(stores) == 1 else path)
    if store.record.exists():
        if not store.finished and not store.checkpoint_steps():
            raise ShardlineError(f"'{name}' has no checkpoint yet. `shardline peek` shows what it will be fed.")
        return store.model if store.finished else store.root / f"step-{store.checkpoint_steps()[-1]}"
    if path.is_dir():
        raise ShardlineError(f"{path} has no {PROVENANCE}. Name a run, or a `model` or `step-N` folder.")
    records = (Store(root).record for root in layout.stores())
    if earlier := [record.parent.name for record in records if record.exists() and RunOutline.read(record).run == name]:
        raise ShardlineError(
            f"'{name}' has no results now, but the store has trainings of it. Name one: {', '.join(earlier)}."
        )
    runs = [folder.name for folder in children(layout.root / "runs")]
    hint = suggest(name, runs) if runs else "Nothing has been trained there; name the config with --configfile."
    raise ShardlineError(f"'{name}' is no folder, and no run or identity in {layout.root}. {hint}")
