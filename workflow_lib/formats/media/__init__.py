"""Images, time series and graphs with text about them, from JSON, CSV, Parquet or a Hugging Face dataset."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import children
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.rows import ARROW_SUFFIXES, AnyFileSettings
from workflow_lib.sources.text import plain_suffix

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", *ARROW_SUFFIXES)
TABLE_NAMES = ("metadata", "captions", "annotations")


def _is_named_table(name: str) -> bool:
    return plain_suffix(name) in TABLE_SUFFIXES and name.lower().partition(".")[0] in TABLE_NAMES


class MediaFileSettings(AnyFileSettings):
    rows_at_once = 32


@FORMATS.register("images")
class ImageSettings(MediaFileSettings):
    image_root: str | None = None
    """What a table's paths are relative to. By default, the table's folder."""
    check_images: bool = True
    """Decodes each image whole, so that a damaged one shows before training. False reads only its header."""

    def files_of(self, source: Path) -> list[Path]:
        """A folder of images is one source, however many it holds."""
        if not source.is_dir():
            return [source]
        tables = children(source, lambda name: plain_suffix(name) in TABLE_SUFFIXES and not name.startswith("."))
        if named := [path for path in tables if _is_named_table(path.name)]:
            if len(named) > 1:
                raise ShardlineError(f"{source} has both {named[0].name} and {named[1].name}. Name one in its place.")
            return named
        if any(path.suffix in ARROW_SUFFIXES or path.name == "dataset_dict.json" for path in tables):
            return super().files_of(source)
        inner = (path for folder in children(source) if folder.is_dir() for path in children(folder, _is_named_table))
        if table := next(inner, None):
            raise ShardlineError(f"{source} has its captions in {table}. Name each such folder, as its own split.")
        return [source]

    def companions(self, path: Path) -> Iterable[Path]:
        from workflow_lib.formats.media.images import files_read_with

        return files_read_with(self.reader(path, str(path)))

    def rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.media.images import folder_rows

        return folder_rows(reader.path, self.encoding, reader.counts) if reader.path.is_dir() else super().rows(reader)

    def shape(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.rows.media import ImageShape

        shape = ImageShape(fields, self, reader.class_labels)
        shape.root = Path(self.image_root).expanduser() if self.image_root else reader.path.parent
        return shape


@FORMATS.register("time_series")
class SeriesSettings(MediaFileSettings):
    time_axis: Literal[0, 1] | None = None
    """For several channels: 0 where each inner list is a time step, 1 (the default) where it is a channel."""

    def shape(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.rows.media import SeriesShape

        shape = SeriesShape(fields, self, reader.class_labels)
        shape.time_axis = self.time_axis
        return shape


@FORMATS.register("graph")
class GraphSettings(MediaFileSettings):
    def shape(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.rows.media import GraphShape

        return GraphShape(fields, self, reader.class_labels)
