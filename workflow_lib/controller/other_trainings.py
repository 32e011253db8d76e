"""The trainings that `gc` spares though its config does not need them, since another config may."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from workflow_lib.audit.subject import SHORTEST_PREFIX
from workflow_lib.config.snapshot import Snapshot
from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.core.files import children
from workflow_lib.core.settings import DamagedFile
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.training.current import current_trainings, project_name
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import RunOutline
from workflow_lib.training.store import Store


class OtherTraining(NamedTuple):
    store: Store
    run: str | None
    """The run whose current training it is, where that is known."""
    name: str
    """What `--drop` knows it by."""
    config: str | None = None

    def __str__(self) -> str:
        if not self.run:
            return f"{self.store.root}, which an earlier release trained for a config that is not known"
        return f"{self.store.root}, the current training of {self.run}" + f" in {self.config}" * bool(self.config)


def other_trainings(snapshot: Snapshot, drop: Sequence[str]) -> list[OtherTraining]:
    """Lists each once, without those that `drop` names by their run or identity."""
    found = [training for training in _candidates(snapshot) if training.store.record.exists()]
    for name in drop:
        if name in snapshot.config.runs:
            raise ShardlineError(f"--drop {name}: that run is in the config. Take it out first, or name an identity.")
        if not any(_is_named(training, name) for training in found):
            known = {training.name for training in found}
            raise ShardlineError(f"--drop {name}: no other run or training has that name. {suggest(name, known)}")
    kept: dict[tuple[str, str | None], OtherTraining] = {}
    for training in found:
        if not any(_is_named(training, name) for name in drop):
            kept.setdefault((training.store.identity, training.run), training)
    return list(kept.values())


def _candidates(snapshot: Snapshot) -> Iterator[OtherTraining]:
    layout, seen = snapshot.layout, set[str]()

    def of_run(run: str, identity: str, config: str | None = None) -> OtherTraining:
        seen.add(identity)
        return OtherTraining(
            Store(layout.store(identity)), run, identity if run in snapshot.config.runs else run, config
        )

    for record in current_trainings(layout):
        if record.project != project_name(layout):
            project = os.path.normpath(layout.root.resolve() / record.project)
            yield of_run(record.run, record.identity, os.path.join(project, record.config))
        elif record.config != snapshot.config_name or record.run not in snapshot.config.runs:
            yield of_run(record.run, record.identity, record.config)
    for run in (folder.name for folder in children(layout.root / "runs") if folder.name not in snapshot.config.runs):
        with suppress(DamagedFile, OSError):
            if planned := Store.planned(layout, run):
                yield of_run(run, planned.identity)
            yield of_run(run, Provenance.read(layout.run(run).model / PROVENANCE).identity)
    for store in map(Store, layout.stores()):
        # A record of version 1 comes from before `current_trainings`.
        is_unknown = store.identity not in seen and store.record.exists() and store.attempts.exists()
        if is_unknown and RunOutline.read(store.record).format_version == 1:
            yield OtherTraining(store, None, store.identity)


def _is_named(training: OtherTraining, name: str) -> bool:
    return name == training.run or (len(name) >= SHORTEST_PREFIX and training.store.identity.startswith(name))
