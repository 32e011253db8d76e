"""The `webanno` format: WebAnno TSV 3, as WebAnno and INCEpTION export it. reader.py reads such a file."""

from pathlib import Path
from typing import Any

from workflow_lib.formats.base import FORMATS, Reader
from workflow_lib.formats.entities import EntitySettings

HEADER = "#FORMAT=WebAnno TSV 3"
"""How every such file begins."""


@FORMATS.register("webanno")
class WebAnnoSettings(EntitySettings):
    """The settings of a dataset of WebAnno TSV 3 files."""

    layer: str | None = None
    """The span layer and its feature that hold the entities' types, such as `NamedEntity.value`. By default that one,
    or else the only feature of a custom layer."""

    def reader(self, path: Path, name: str) -> Reader[Any]:
        """Returns a reader for the file at `path`, which messages call `name`."""
        from workflow_lib.formats.webanno.reader import WebAnnoReader

        return WebAnnoReader(path, name, self)
