"""Finds the trainings that `gc` keeps although its config does not need them, because another config may.

A training is one folder of checkpoints in the store, named by its identity: the digest of its settings and data.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from workflow_lib.audit.checkpoint import MIN_IDENTITY_PREFIX_LENGTH
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.files import list_dir
from workflow_lib.core.settings import CorruptFileError
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.training.current_trainings import read_current_trainings, relative_project_path
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import PartialRunSpec
from workflow_lib.training.store import RunStore


class ProtectedTraining(NamedTuple):
    """Describes a training that another config may still use."""

    store: RunStore
    """The training's folder."""
    run: str | None
    """The name of the run that uses this training, or None for an earlier release's training, whose run is unknown."""
    drop_name: str
    """The name to give to `gc --drop` in order to delete this training."""
    config_name: str | None = None
    """The config that has that run, or None if the run is known only from its folder in `results`."""

    def __str__(self) -> str:
        if not self.run:
            return f"{self.store.root}, which an earlier release trained for a config that is not known"
        where = f" in {self.config_name}" if self.config_name else ""
        return f"{self.store.root}, the current training of {self.run}{where}"


def find_protected_trainings(snapshot: ConfigSnapshot, drop: Sequence[str]) -> list[ProtectedTraining]:
    """Lists each protected training once, except those that `drop` names by run or by identity.

    Raises `ShardlineError` if a name in `drop` is a run of this config, or matches no training.
    """
    candidates = [training for training in _iter_candidates(snapshot) if training.store.spec_path.exists()]
    for name in drop:
        if name in snapshot.config.runs:
            raise ShardlineError(f"--drop {name}: that run is in the config. Take it out first, or name an identity.")
        if not any(_matches_name(training, name) for training in candidates):
            known = {training.drop_name for training in candidates}
            raise ShardlineError(f"--drop {name}: no other run or training has that name. {did_you_mean(name, known)}")
    unique: dict[tuple[str, str | None], ProtectedTraining] = {}
    for training in candidates:
        if not any(_matches_name(training, name) for name in drop):
            unique.setdefault((training.store.identity, training.run), training)
    return list(unique.values())


def _iter_candidates(snapshot: ConfigSnapshot) -> Iterator[ProtectedTraining]:
    """Yields other configs' current trainings, those of runs outside the config, and those of earlier releases."""
    layout, seen = snapshot.layout, set[str]()

    def of_run(run: str, identity: str, config: str | None = None) -> ProtectedTraining:
        seen.add(identity)
        drop_name = identity if run in snapshot.config.runs else run
        return ProtectedTraining(RunStore(layout.store_dir(identity)), run, drop_name, config)

    for record in read_current_trainings(layout):
        if record.project != relative_project_path(layout):
            project = os.path.normpath(layout.root.resolve() / record.project)
            yield of_run(record.run, record.identity, os.path.join(project, record.config))
        elif record.config != snapshot.config_name or record.run not in snapshot.config.runs:
            yield of_run(record.run, record.identity, record.config)
    for run in (folder.name for folder in list_dir(layout.root / "runs") if folder.name not in snapshot.config.runs):
        with suppress(CorruptFileError, OSError):
            if planned := RunStore.for_run_if_planned(layout, run):
                yield of_run(run, planned.identity)
        with suppress(CorruptFileError, OSError):
            yield of_run(run, Provenance.read(layout.run(run).model / PROVENANCE_FILE).identity)
    for store in map(RunStore, layout.list_store_dirs()):
        # A spec of version 1 was written before current trainings were recorded, so its config is unknown.
        is_unknown = store.identity not in seen and store.spec_path.exists() and store.attempts_dir.exists()
        if is_unknown and PartialRunSpec.read(store.spec_path).format_version == 1:
            yield ProtectedTraining(store, None, store.identity)


def _matches_name(training: ProtectedTraining, name: str) -> bool:
    is_identity_prefix = len(name) >= MIN_IDENTITY_PREFIX_LENGTH and training.store.identity.startswith(name)
    return name == training.run or is_identity_prefix
