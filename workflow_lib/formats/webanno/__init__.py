"""The `webanno` format: WebAnno TSV 3, as WebAnno and INCEpTION export it. reader.py reads such a file."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import FORMATS, Reader
from workflow_lib.formats.entities import EntitySettings
from workflow_lib.sources.text import UnreadableFileError, read_lines

HEADER = "#FORMAT=WebAnno TSV 3"
"""How every such file begins."""


def is_in_project(path: PurePath) -> bool:
    """Returns whether a file lies where a project's export keeps annotations: `annotation/DOCUMENT/ANNOTATOR.tsv`."""
    return path.suffix == ".tsv" and path.parts[-3:-2] in (("annotation",), ("curation",))


@FORMATS.register("webanno")
class WebAnnoSettings(EntitySettings):
    """The settings of a dataset of WebAnno TSV 3 files."""

    layer: str | None = None
    """The span layer and its feature that hold the entities' types, such as `NamedEntity.value`. By default that one,
    or else the only feature of a custom layer."""

    def list_files(self, source: Path) -> list[Path]:
        """Returns a folder's files, or of a project's export each document's curated or only annotation."""
        files = super().list_files(source)
        if not source.is_dir() or not (exported := [path for path in files if is_in_project(path)]):
            return files
        by_document: dict[str, list[Path]] = {}
        for path in exported:
            if path.stem != "INITIAL_CAS":  # the text before anyone annotated it
                by_document.setdefault(path.parent.name, []).append(path)
        chosen = [[path for path in paths if path.parts[-3] == "curation"] or paths for paths in by_document.values()]
        if several := next((paths for paths in chosen if len(paths) > 1), None):
            raise ShardlineError(
                f"{several[0].parent} has several annotators' files. Curate it, or delete all but one."
            )
        return [path for (path,) in chosen]

    def check_across_files(self, files: Sequence[Path], findings: Findings) -> None:
        """Adds an error if no file has the layer that `layer` names. The tools leave an unused layer out of a file."""
        if self.layer:
            with suppress(UnreadableFileError):  # which the file's reader reports
                starts = (line for path in files for _, line in islice(read_lines(path, "", self.encoding), 100))
                layers = {line.partition("|")[0].rpartition(".")[2] for line in starts if line.startswith("#T_SP=")}
                if (name := self.layer.partition(".")[0]) not in layers:
                    findings.error("no layer", "", f"No file has the layer `{name}`. {did_you_mean(name, layers)}")

    def reader(self, path: Path, name: str) -> Reader[Any]:
        """Returns a reader for the file at `path`, which messages call `name`."""
        from workflow_lib.formats.webanno.reader import WebAnnoReader

        return WebAnnoReader(path, name, self)
