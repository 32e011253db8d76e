"""WebDataset shards that another tool made. They are indexed, and their media is read in place."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from braceexpand import braceexpand

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.subsets import choose_subset
from workflow_lib.formats.webdataset.agreement import check_agreement
from workflow_lib.formats.webdataset.layouts import manifest_problems, split_folders, tars_in


@FORMATS.register("webdataset")
class WebDatasetSettings(RowSettings):
    why_no_download = "is read in place. Download the tars, and give their folder."

    answer_after: str = "Answer:"
    """Where a text member has this, the text through it is the prompt, and only the rest is trained on."""
    time_axis: Literal[0, 1] | None = None
    """For several channels: 0 where each inner list is a time step, 1 (the default) where it is a channel."""
    check_images: bool = True
    """Decodes each image whole, so that a damaged one shows before training. False reads only its header."""

    def expand(self, source: str) -> list[str]:
        try:
            return [source] if Path(source).exists() else list(braceexpand(source, escape=False))
        except ValueError:
            raise ShardlineError(f"{source} has an unclosed brace. Write a range as {{000..099}}.") from None

    def files_of(self, source: Path) -> list[Path]:
        if not source.is_dir():
            return [source]
        folders = split_folders(source)
        chosen = choose_subset(self.subset_of(str(source)), folders, str(source))
        tars = tars_in(folders[chosen] if chosen else source)
        if problem := next(manifest_problems(source, tars), None):
            raise ShardlineError(" ".join(map(str, problem)))
        return tars

    def check_together(self, files: Sequence[Path], findings: Findings) -> None:
        check_agreement(files, findings)

    def rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.webdataset.samples import sample_rows

        return sample_rows(reader.path, reader.name, self, reader.counts)

    def shape(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.webdataset.samples import shape_of_samples

        return shape_of_samples(fields, self)
