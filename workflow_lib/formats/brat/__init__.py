"""The `brat` standoff format, in which NAME.ann lists the entities of NAME.txt. reader.py reads such a pair."""

from pathlib import Path
from typing import Any, Literal

from workflow_lib.formats.base import FORMATS, Reader, list_paired_files
from workflow_lib.formats.entities import EntitySettings

TEXT_SUFFIX, ANN_SUFFIX = ".txt", ".ann"


@FORMATS.register("brat")
class BratSettings(EntitySettings):
    """The settings of a dataset of brat documents. Every document needs both of its files."""

    discontinuous: Literal["fragments", "enclose", "fail"] = "fragments"
    """How to read an entity in several fragments: as one entity per fragment, as one that encloses all of them, or as
    an error."""

    def list_files(self, source: Path) -> list[Path]:
        """Returns the `.txt` and `.ann` file of every document. Raises if either is missing."""
        paths = [path for path in super().list_files(source) if path.suffix.lower() in (TEXT_SUFFIX, ANN_SUFFIX)]
        return list_paired_files(paths, (TEXT_SUFFIX, ANN_SUFFIX), "brat needs both .txt and .ann, even an empty one.")

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        """Returns the reader of a `.txt` file, or None for an `.ann` file, which is read along with its text.

        `name` is the file's name or URL as records and messages give it.
        """
        from workflow_lib.formats.brat.reader import BratReader

        return None if path.suffix == ANN_SUFFIX else BratReader(path, name, self)
