"""Records which training each run of each config last planned, so that `shardline gc` keeps those trainings.

The store keeps each training in a folder that is named by its identity, a hash of its inputs.
"""

import os
from pathlib import Path

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import VersionedModel


class CurrentTraining(VersionedModel):
    """Says which training in the store a run of one project's config file last planned."""

    project: str
    """The project's working directory, relative to the results folder. Two projects may share that folder."""
    config: str
    """Names the config by its files and any overrides from the command line."""
    run: str
    """The run's name in that config."""
    identity: str
    """The name of the training's folder in the store."""


def relative_project_path(layout: ResultsLayout) -> str:
    """Returns the working directory, relative to the results folder."""
    return os.path.relpath(Path.cwd(), layout.root.resolve())


def record_current_training(layout: ResultsLayout, config: str, run: str, identity: str) -> None:
    """Records `identity` as the run's current training, in place of any earlier one."""
    record = CurrentTraining(project=relative_project_path(layout), config=config, run=run, identity=identity)
    path = layout.current_trainings_dir / f"{digest_value([record.project, config, run])[:16]}.json"
    if not path.exists() or CurrentTraining.read(path) != record:
        record.write(path)


def read_current_trainings(layout: ResultsLayout) -> list[CurrentTraining]:
    """Returns the records of every project and config that uses this results folder."""
    return list(map(CurrentTraining.read, list_visible_files(layout.current_trainings_dir)))
