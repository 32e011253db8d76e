"""brat's standoff format: each NAME.txt has its entities in NAME.ann."""

from pathlib import Path
from typing import Any, Literal

from workflow_lib.formats.base import FORMATS, Reader, list_paired_files
from workflow_lib.formats.entities import EntitySettings

TEXT_SUFFIX, ANN_SUFFIX = ".txt", ".ann"


@FORMATS.register("brat")
class BratSettings(EntitySettings):
    discontinuous: Literal["fragments", "enclose", "fail"] = "fragments"
    """For an entity in several pieces: each piece is an entity, one entity spans them all, or it is an error."""

    def list_files(self, source: Path) -> list[Path]:
        found = [path for path in super().list_files(source) if path.suffix.lower() in (TEXT_SUFFIX, ANN_SUFFIX)]
        return list_paired_files(
            found, (TEXT_SUFFIX, ANN_SUFFIX), f"brat needs both {TEXT_SUFFIX} and {ANN_SUFFIX}, even an empty one."
        )

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        from workflow_lib.formats.brat.reader import BratReader

        return None if path.suffix == ANN_SUFFIX else BratReader(path, name, self)
