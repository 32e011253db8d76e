"""Finds the checkpoint that a user names, and the project and store that it came from.

A training's identity is a hash of its inputs. The store keeps each training in a folder that has this name.
"""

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
"""The fewest leading hex digits of a training's identity that a user may give in place of the whole identity."""


@dataclass(frozen=True)
class AuditedCheckpoint:
    """Holds a checkpoint's or final model's folder, its provenance, and where its project's files are now."""

    name: str
    """The name that the user gave, or for an ancestor, its identity."""
    folder: Path
    provenance: Provenance
    project_dir: Path
    """The folder that the paths in the recorded config are relative to."""
    layout: ResultsLayout
    """Locates that project's results folder and store."""

    @classmethod
    def find(cls, name: str, layout: ResultsLayout) -> Self:
        """Opens the checkpoint that `name` gives: a run, an identity or its first digits, or a folder.

        A run or an identity gives its final model, or if it is unfinished, its newest checkpoint.
        """
        folder = _resolve_checkpoint_dir(name, layout)
        return cls._locate(name, folder, Provenance.read(folder / PROVENANCE_FILE), Path.cwd(), layout)

    @classmethod
    def _locate(cls, name: str, folder: Path, provenance: Provenance, project: Path, layout: ResultsLayout) -> Self:
        """Prefers `project`, if it has the training, to the recorded project, since projects are moved and copied."""
        store, location = RunStore(layout.store_dir(provenance.identity)), provenance.location
        recorded, resolved, results = Path(location.project), folder.resolve(), layout.root.resolve()
        is_inside = store.root.resolve().is_relative_to(results) or resolved.is_relative_to(results)
        has_training = store.spec_path.exists() and (is_inside or results in store.registered_results_dirs())
        is_in_recorded = resolved.is_relative_to(recorded) and not resolved.is_relative_to(project)
        if os.access(recorded, os.R_OK | os.X_OK) and (is_in_recorded or not has_training):
            project, layout = recorded, ResultsLayout(recorded / location.results, recorded / location.store)
        if (resolved.parent / store.spec_path.name).exists():
            layout = ResultsLayout(layout.root, resolved.parent.parent)
        return cls(name, folder.absolute(), provenance, project, layout.absolute())

    def __str__(self) -> str:
        return f"{self.provenance.run} ({self.provenance.identity}) at step {self.provenance.step:,}"

    @property
    def store(self) -> RunStore:
        """The folder of this one training in the project's store, with its plan and checkpoints. It may be gone."""
        return RunStore(self.layout.store_dir(self.provenance.identity))

    def locate_ancestor(self, provenance: Provenance) -> Self:
        """Returns the store's copy of the checkpoint that `provenance` describes. Its folder may be missing."""
        store, provenance = RunStore(self.layout.store_dir(provenance.identity)), provenance.as_stored()
        folder = store.model_dir if provenance.is_model else store.root / f"step-{provenance.step}"
        if provenance.location == self.provenance.location:
            return replace(self, name=provenance.identity, folder=folder, provenance=provenance)
        return self._locate(provenance.identity, folder, provenance, self.project_dir, self.layout)

    def lineage(self) -> list[Self]:
        """Returns this checkpoint, then the one that it was resumed or initialised from, and so on."""
        return [self, *map(self.locate_ancestor, list(self.provenance.lineage())[1:])]

    def load_scorecard(self) -> Scorecard | None:
        """Returns the held-out scores, or None if this checkpoint is not the final model or was never scored.

        Runs that differ only in how they predict share a model and each has its own scores, so the name picks a run.
        """
        final = self.store.model_dir / PROVENANCE_FILE
        paths = {path.stem: path for path in list_dir(self.store.scores_dir)}
        if not paths or not final.exists() or Provenance.read(final).step != self.provenance.step:
            return None
        if self.provenance.exported_from:  # its weights may be rounded otherwise than those that were scored
            return None
        candidates = (self.name, self.folder.parent.name, self.provenance.run, *paths)
        return Scorecard.read(next(paths[run] for run in candidates if run in paths))


def _resolve_checkpoint_dir(name: str, layout: ResultsLayout) -> Path:
    path, run = Path(name).expanduser(), layout.run(name)
    if path.is_file() and path.name == PROVENANCE_FILE:
        return path.parent
    for folder in (path, run.model, path / run.model.name):
        if (folder / PROVENANCE_FILE).is_file():
            return folder
    roots = layout.list_store_dirs()
    matches = [root for root in roots if len(name) >= MIN_IDENTITY_PREFIX_LENGTH and root.name.startswith(name)]
    store = RunStore.for_run_if_planned(layout, name) or RunStore(matches[0] if len(matches) == 1 else path)
    if store.spec_path.exists():
        if not store.is_finished and not store.checkpoint_steps():
            raise ShardlineError(f"'{name}' has no checkpoint yet. `shardline peek` shows what the run will be fed.")
        return store.model_dir if store.is_finished else store.root / f"step-{store.checkpoint_steps()[-1]}"
    if path.is_dir():
        raise ShardlineError(f"{path} has no {PROVENANCE_FILE}. Name a run, or a `model` or `step-N` folder.")
    specs = filter(Path.exists, (RunStore(root).spec_path for root in roots))
    if earlier := ", ".join(spec.parent.name for spec in specs if PartialRunSpec.read(spec).run == name):
        raise ShardlineError(f"'{name}' has no results now, but the run has stored trainings. Name one: {earlier}.")
    runs = [folder.name for folder in list_dir(layout.root / "runs")]
    hint = did_you_mean(name, runs) if runs else "Nothing has been trained there; name the config with --configfile."
    raise ShardlineError(f"'{name}' is no folder, and no run or identity in {layout.root}. {hint}")
