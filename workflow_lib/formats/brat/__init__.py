"""brat's standoff format: each NAME.txt has its entities in NAME.ann."""

from pathlib import Path
from typing import Any, Literal

from workflow_lib.formats.base import FORMATS, Reader, paired_files
from workflow_lib.formats.entities import EntitySettings

TEXT, ANNOTATIONS = ".txt", ".ann"


@FORMATS.register("brat")
class BratSettings(EntitySettings):
    discontinuous: Literal["fragments", "enclose", "fail"] = "fragments"
    """For an entity in several pieces: each piece is an entity, one entity spans them all, or it is an error."""

    def files_of(self, source: Path) -> list[Path]:
        found = [path for path in super().files_of(source) if path.suffix.lower() in (TEXT, ANNOTATIONS)]
        return paired_files(found, (TEXT, ANNOTATIONS), f"brat needs both {TEXT} and {ANNOTATIONS}, even an empty one.")

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        from workflow_lib.formats.brat.reader import BratReader

        return None if path.suffix == ANNOTATIONS else BratReader(path, name, self)
