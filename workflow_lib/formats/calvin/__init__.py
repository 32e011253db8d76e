"""Robot episodes in LeRobot's layout, as CALVIN is published."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.calvin.lerobot import INFO_FILE, LeRobotMetadata
from workflow_lib.formats.rows import RowSettings
from workflow_lib.shards.checks import DuplicatePolicy
from workflow_lib.sources.settings import UrlSource


@FORMATS.register("calvin")
class CalvinSettings(RowSettings):
    fetches_whole_repository = True

    leaks: DuplicatePolicy = "fail"
    """For an episode that two splits have."""
    cameras: list[str] | None = None
    """The columns to read, such as `observation.images.top`. By default, all that hold images."""
    check_images: bool = True
    """Decodes each image whole, so that a damaged one shows before training. False reads only its header."""

    @model_validator(mode="after")
    def _check_grouping_and_sources(self) -> Self:
        if self.group_by:
            raise_validation_errors({("group_by",): "each episode is a group already. Remove this key."})
        for split, sources in self.splits.items():
            if any(isinstance(source, UrlSource) for source in sources):
                raise_validation_errors(
                    {("splits", split): "an export is a folder. Download and unpack it, and give its path."}
                )
        return self

    def list_files(self, source: Path) -> list[Path]:
        if not (source / INFO_FILE).is_file():
            raise ShardlineError(
                f"{source} has no {INFO_FILE}. Name the root of a LeRobot export, not CALVIN's .npz files."
            )
        LeRobotMetadata(source, str(source)).read_episodes(self.get_source_split(str(source)))
        return [source]

    def list_sidecar_files(self, path: Path) -> Iterable[Path]:
        return LeRobotMetadata(path, str(path)).list_files(self.get_source_split(str(path)))

    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.calvin.steps import read_step_rows

        return read_step_rows(
            LeRobotMetadata(reader.path, reader.name), self.get_source_split(reader.name), self.cameras, reader.counts
        )

    def build_schema(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.rows.media import RobotStepSchema

        return RobotStepSchema(fields.rows, reader.path)
