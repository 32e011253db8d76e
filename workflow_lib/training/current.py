"""Records which training each run of each config last planned, so that `gc` spares them all."""

from pathlib import Path

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import visible_files
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import Stored


class CurrentTraining(Stored):
    config: str
    run: str
    identity: str

    def path(self, layout: Layout) -> Path:
        return layout.current_trainings / f"{digest_value([self.config, self.run])[:16]}.json"


def mark_current(layout: Layout, config: str, run: str, identity: str) -> None:
    record = CurrentTraining(config=config, run=run, identity=identity)
    if not (path := record.path(layout)).exists() or CurrentTraining.read(path) != record:
        record.write(path)


def current_trainings(layout: Layout) -> list[CurrentTraining]:
    return list(map(CurrentTraining.read, visible_files(layout.current_trainings)))
