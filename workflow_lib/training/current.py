"""Records which training each run of each config last planned, so that `gc` spares them all."""

import os
from pathlib import Path

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import visible_files
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import Stored


class CurrentTraining(Stored):
    project: str
    """The working directory, from the results' folder. Two projects may share that folder."""
    config: str
    run: str
    identity: str

    def path(self, layout: Layout) -> Path:
        return layout.current_trainings / f"{digest_value([self.project, self.config, self.run])[:16]}.json"


def project_name(layout: Layout) -> str:
    return os.path.relpath(Path.cwd(), layout.root.resolve())


def mark_current(layout: Layout, config: str, run: str, identity: str) -> None:
    record = CurrentTraining(project=project_name(layout), config=config, run=run, identity=identity)
    if not (path := record.path(layout)).exists() or CurrentTraining.read(path) != record:
        record.write(path)


def current_trainings(layout: Layout) -> list[CurrentTraining]:
    return list(map(CurrentTraining.read, visible_files(layout.current_trainings)))
