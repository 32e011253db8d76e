"""Records which training each run of each config last planned, so that `gc` spares them all."""

import os
from pathlib import Path

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import VersionedModel


class CurrentTraining(VersionedModel):
    project: str
    """The working directory, from the results' folder. Two projects may share that folder."""
    config: str
    run: str
    identity: str

    def path(self, layout: ResultsLayout) -> Path:
        return layout.current_trainings_dir / f"{digest_value([self.project, self.config, self.run])[:16]}.json"


def relative_project_path(layout: ResultsLayout) -> str:
    return os.path.relpath(Path.cwd(), layout.root.resolve())


def record_current_training(layout: ResultsLayout, config: str, run: str, identity: str) -> None:
    record = CurrentTraining(project=relative_project_path(layout), config=config, run=run, identity=identity)
    if not (path := record.path(layout)).exists() or CurrentTraining.read(path) != record:
        record.write(path)


def read_current_trainings(layout: ResultsLayout) -> list[CurrentTraining]:
    return list(map(CurrentTraining.read, list_visible_files(layout.current_trainings_dir)))
