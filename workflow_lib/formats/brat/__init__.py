"""brat's standoff format: each NAME.txt has its entities in NAME.ann."""

from pathlib import Path
from typing import Any, Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.base import FORMATS, Reader
from workflow_lib.formats.entities import EntitySettings

TEXT, ANNOTATIONS = ".txt", ".ann"


@FORMATS.register("brat")
class BratSettings(EntitySettings):
    discontinuous: Literal["fragments", "enclose", "fail"] = "fragments"
    """For an entity in several pieces: each piece is an entity, one entity spans them all, or it is an error."""

    def files_of(self, source: Path) -> list[Path]:
        found = [path for path in super().files_of(source) if path.suffix in (TEXT, ANNOTATIONS)]
        pairs = sorted({path.with_suffix(suffix) for path in found for suffix in (TEXT, ANNOTATIONS)})
        if lone := next((path for path in pairs if not path.is_file()), None):
            raise ShardlineError(f"{lone} is missing. brat needs both {TEXT} and {ANNOTATIONS}, even an empty one.")
        return pairs

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        from workflow_lib.formats.brat.reader import BratReader

        return None if path.suffix == ANNOTATIONS else BratReader(path, name, self)
