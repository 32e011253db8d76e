"""The `webdataset` format: tar shards that another tool wrote. They are indexed, and their media is read in place.

Start with samples.py, which turns a tar's samples into rows. manifests.py and consistency.py check the tars against
their manifest and each other, and validation.py runs all checks for `shardline validate`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.source_splits import ALL_SPLITS, match_source_split
from workflow_lib.formats.webdataset.consistency import check_tar_consistency
from workflow_lib.formats.webdataset.manifests import find_manifest_problems, find_split_folders, find_tars

if TYPE_CHECKING:
    from workflow_lib.formats.rows.reader import RowReader
    from workflow_lib.formats.rows.schema import FieldFinder, RowSchema


@FORMATS.register("webdataset")
class WebDatasetSettings(RowSettings):
    """The settings of a WebDataset. Each source is a tar, a folder of tars, or a pattern of tars."""

    local_only_error = "is read in place. Download the tars, and give their folder."
    """The error message for a URL or hub source, which this format refuses."""
    allows_empty_files = True
    """img2dataset writes an empty tar where every download failed."""

    answer_after: str = "Answer:"
    """The marker that ends the prompt in the text of a sample with media. Only what follows its first occurrence is
    trained on. A text without it is all answer, except that a time series' text of several lines has its first line as
    the prompt."""
    time_axis: Literal[0, 1] | None = None
    """For a series of several channels: 0 if each inner list is a time step, or 1 if it is a channel. Unset,
    the lists are channels, and a series with more channels than steps is refused."""
    check_images: bool = True
    """Decodes every image in full, so that damage is found before training. If false, only headers are read."""

    def list_files(self, source: Path) -> list[Path]:
        """Returns the tars of this split. Raises if a folder's tars do not match its manifest."""
        if not source.is_dir():
            return [source]
        folders = find_split_folders(source)
        requested = self.get_source_split(str(source))
        split = match_source_split(requested, folders, str(source))
        tars = find_tars(folders[split] if split else source)
        if len(folders) == 1 and requested not in (None, ALL_SPLITS) and tars != find_tars(*folders.values()):
            fix = f"Give the folder or a pattern of only the tars of '{requested}'."
            raise ShardlineError(f"{source} has the split '{min(folders)}' and tars outside that split. {fix}")
        if problem := next(find_manifest_problems(source, tars), None):
            raise ShardlineError(" ".join(map(str, problem)))
        return tars

    def check_across_files(self, files: Sequence[Path], findings: Findings) -> None:
        """Adds an error for each key that two tars share, and each count or digest that differs from the manifest."""
        check_tar_consistency(files, findings)

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields a row for each sample of the reader's tar, or a `BadRow` for a sample that is invalid."""
        from workflow_lib.formats.webdataset.samples import read_tar_rows

        return read_tar_rows(reader.path, reader.name, self, reader.counts)

    def build_schema(self, fields: "FieldFinder", reader: "RowReader") -> "RowSchema | None":
        """Returns the parser for the tar's kind of media, or None if the samples hold only text."""
        from workflow_lib.formats.webdataset.samples import detect_sample_schema

        return detect_sample_schema(fields, self)
