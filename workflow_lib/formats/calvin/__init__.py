"""The `calvin` format: robot episodes in LeRobot's layout, in which CALVIN is published.

lerobot.py reads the dataset's `meta/` folder, and steps.py turns its episodes into one row per step.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.calvin.lerobot import INFO_FILE, LeRobotMetadata
from workflow_lib.formats.rows import RowSettings
from workflow_lib.shards.duplicates import DuplicatePolicy
from workflow_lib.sources.settings import ObjectSource, UrlSource

if TYPE_CHECKING:
    from workflow_lib.formats.rows.reader import RowReader
    from workflow_lib.formats.rows.schema import FieldFinder, RowSchema


@FORMATS.register("calvin")
class CalvinSettings(RowSettings):
    """The settings of a LeRobot dataset. Each source is the dataset's root folder, or its repository on the hub."""

    fetches_whole_repository = True
    """A hub dataset is downloaded as its repository's files, and not as one table, since `meta/` is needed."""

    leaks: DuplicatePolicy = "fail"
    """What to do with an episode that occurs in two splits."""
    cameras: list[str] | None = None
    """The image columns to read, such as `observation.images.top`. By default, every column of images."""
    check_images: bool = True
    """Decodes every image in full, so that damage is found before training. If false, only headers are read."""

    @model_validator(mode="after")
    def _check_grouping_and_sources(self) -> Self:
        if self.group_by:
            raise_validation_errors({("group_by",): "each episode is a group already. Remove this key."})
        for split, sources in self.splits.items():
            if any(isinstance(source, UrlSource | ObjectSource) for source in sources):
                raise_validation_errors({("splits", split): "must be a folder. Download and unpack the dataset first."})
        return self

    def list_files(self, source: Path) -> list[Path]:
        """Returns the root folder as the only file, after checking the dataset's metadata."""
        if not (source / INFO_FILE).is_file():
            raise ShardlineError(f"{source} has no {INFO_FILE}. Name a LeRobot dataset, not CALVIN's .npz files.")
        LeRobotMetadata(source, str(source)).read_episodes(self.get_source_split(str(source)))
        return [source]

    def list_sidecar_files(self, path: Path) -> Iterable[Path]:
        """Returns the metadata and episode files under the root `path`, which count in the dataset's digest."""
        return LeRobotMetadata(path, str(path)).list_files(self.get_source_split(str(path)))

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields a row for each step of the source's split, and a `BadRow` for each episode that cannot be read."""
        from workflow_lib.formats.calvin.steps import read_step_rows

        metadata = LeRobotMetadata(reader.path, reader.name)
        return read_step_rows(metadata, self.get_source_split(reader.name), self.cameras, reader.counts)

    def build_schema(self, fields: "FieldFinder", reader: "RowReader") -> "RowSchema":
        """Returns the parser that turns each row into a robot step."""
        from workflow_lib.formats.rows.media import RobotStepSchema

        return RobotStepSchema(fields.rows, reader.path)
