"""The trainings that `gc` spares though its config does not need them, since another config may."""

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
    store: RunStore
    run: str | None
    """The run whose current training it is, where that is known."""
    drop_name: str
    """What `--drop` knows it by."""
    config_name: str | None = None

    def __str__(self) -> str:
        if not self.run:
            return f"{self.store.root}, which an earlier release trained for a config that is not known"
        return f"{self.store.root}, the current training of {self.run}" + f" in {self.config_name}" * bool(
            self.config_name
        )


def find_protected_trainings(snapshot: ConfigSnapshot, drop: Sequence[str]) -> list[ProtectedTraining]:
    """Lists each once, without those that `drop` names by their run or identity."""
    found = [training for training in _iter_candidates(snapshot) if training.store.spec_path.exists()]
    for name in drop:
        if name in snapshot.config.runs:
            raise ShardlineError(f"--drop {name}: that run is in the config. Take it out first, or name an identity.")
        if not any(_matches_name(training, name) for training in found):
            known = {training.drop_name for training in found}
            raise ShardlineError(f"--drop {name}: no other run or training has that name. {did_you_mean(name, known)}")
    kept: dict[tuple[str, str | None], ProtectedTraining] = {}
    for training in found:
        if not any(_matches_name(training, name) for name in drop):
            kept.setdefault((training.store.identity, training.run), training)
    return list(kept.values())


def _iter_candidates(snapshot: ConfigSnapshot) -> Iterator[ProtectedTraining]:
    layout, seen = snapshot.layout, set[str]()

    def of_run(run: str, identity: str, config: str | None = None) -> ProtectedTraining:
        seen.add(identity)
        return ProtectedTraining(
            RunStore(layout.store_dir(identity)), run, identity if run in snapshot.config.runs else run, config
        )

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
            yield of_run(run, Provenance.read(layout.run(run).model / PROVENANCE_FILE).identity)
    for store in map(RunStore, layout.list_store_dirs()):
        # A record of version 1 comes from before `current_trainings`.
        is_unknown = store.identity not in seen and store.spec_path.exists() and store.attempts_dir.exists()
        if is_unknown and PartialRunSpec.read(store.spec_path).format_version == 1:
            yield ProtectedTraining(store, None, store.identity)


def _matches_name(training: ProtectedTraining, name: str) -> bool:
    return name == training.run or (
        len(name) >= MIN_IDENTITY_PREFIX_LENGTH and training.store.identity.startswith(name)
    )
