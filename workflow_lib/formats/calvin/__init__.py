"""Robot episodes in LeRobot's layout, as CALVIN is published."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.settings import refuse
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.calvin.export import INFO, Export
from workflow_lib.formats.rows import RowSettings
from workflow_lib.shards.checks import Policy
from workflow_lib.sources.settings import Download


@FORMATS.register("calvin")
class CalvinSettings(RowSettings):
    fetches_whole_repository = True

    leaks: Policy = "fail"
    """For an episode that two splits have."""
    cameras: list[str] | None = None
    """The columns to read, such as `observation.images.top`. By default, all that hold images."""
    check_images: bool = True
    """Decodes each image whole, so that a damaged one shows before training. False reads only its header."""

    @model_validator(mode="after")
    def _keeps_episodes_whole(self) -> Self:
        if self.group_by:
            refuse({("group_by",): "each episode is a group already. Remove this key."})
        for split, sources in self.splits.items():
            if any(isinstance(source, Download) for source in sources):
                refuse({("splits", split): "an export is a folder. Download and unpack it, and give its path."})
        return self

    def files_of(self, source: Path) -> list[Path]:
        if not (source / INFO).is_file():
            raise ShardlineError(f"{source} has no {INFO}. Name the root of a LeRobot export, not CALVIN's .npz files.")
        Export(source, str(source)).episodes(self.subset_of(str(source)))
        return [source]

    def companions(self, path: Path) -> Iterable[Path]:
        return Export(path, str(path)).files(self.subset_of(str(path)))

    def rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.calvin.steps import step_rows

        return step_rows(Export(reader.path, reader.name), self.subset_of(reader.name), self.cameras, reader.counts)

    def shape(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.rows.media import StepShape

        return StepShape(fields.rows, reader.path)
