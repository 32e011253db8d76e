"""WebDataset shards that another tool made. They are indexed, and their media is read in place."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from braceexpand import braceexpand

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.source_splits import match_source_split
from workflow_lib.formats.webdataset.consistency import check_tar_consistency
from workflow_lib.formats.webdataset.manifests import find_manifest_problems, find_split_folders, find_tars


@FORMATS.register("webdataset")
class WebDatasetSettings(RowSettings):
    local_only_error = "is read in place. Download the tars, and give their folder."

    answer_after: str = "Answer:"
    """Where a text member has this, the text through it is the prompt, and only the rest is trained on."""
    time_axis: Literal[0, 1] | None = None
    """For several channels: 0 where each inner list is a time step, 1 (the default) where it is a channel."""
    check_images: bool = True
    """Decodes each image whole, so that a damaged one shows before training. False reads only its header."""

    def expand_pattern(self, source: str) -> list[str]:
        try:
            return [source] if Path(source).exists() else list(braceexpand(source, escape=False))
        except ValueError:
            raise ShardlineError(f"{source} has an unclosed brace. Write a range as {{000..099}}.") from None

    def list_files(self, source: Path) -> list[Path]:
        if not source.is_dir():
            return [source]
        folders = find_split_folders(source)
        chosen = match_source_split(self.get_source_split(str(source)), folders, str(source))
        tars = find_tars(folders[chosen] if chosen else source)
        if problem := next(find_manifest_problems(source, tars), None):
            raise ShardlineError(" ".join(map(str, problem)))
        return tars

    def check_across_files(self, files: Sequence[Path], findings: Findings) -> None:
        check_tar_consistency(files, findings)

    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.webdataset.samples import read_tar_rows

        return read_tar_rows(reader.path, reader.name, self, reader.counts)

    def build_schema(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.webdataset.samples import detect_sample_schema

        return detect_sample_schema(fields, self)
