"""Images, time series and graphs with text about them, from JSON, CSV, Parquet or a Hugging Face dataset."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.rows import ARROW_SUFFIXES, AutoFormatSettings
from workflow_lib.sources.text import uncompressed_suffix

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", *ARROW_SUFFIXES)
CAPTION_TABLE_NAMES = ("metadata", "captions", "annotations")


def _is_caption_table(name: str) -> bool:
    return uncompressed_suffix(name) in TABLE_SUFFIXES and name.lower().partition(".")[0] in CAPTION_TABLE_NAMES


class MediaFileSettings(AutoFormatSettings):
    arrow_batch_size = 32


@FORMATS.register("images")
class ImageSettings(MediaFileSettings):
    image_root: str | None = None
    """What a table's paths are relative to. By default, the table's folder."""
    check_images: bool = True
    """Decodes each image whole, so that a damaged one shows before training. False reads only its header."""

    def list_files(self, source: Path) -> list[Path]:
        """A folder of images is one source, however many it holds."""
        if not source.is_dir():
            return [source]
        tables = list_dir(source, lambda name: uncompressed_suffix(name) in TABLE_SUFFIXES and not name.startswith("."))
        if named := [path for path in tables if _is_caption_table(path.name)]:
            if len(named) > 1:
                raise ShardlineError(f"{source} has both {named[0].name} and {named[1].name}. Name one in its place.")
            return named
        if any(path.suffix in ARROW_SUFFIXES or path.name == "dataset_dict.json" for path in tables):
            return super().list_files(source)
        inner = (path for folder in list_dir(source) if folder.is_dir() for path in list_dir(folder, _is_caption_table))
        if table := next(inner, None):
            raise ShardlineError(f"{source} has its captions in {table}. Name each such folder, as its own split.")
        return [source]

    def list_sidecar_files(self, path: Path) -> Iterable[Path]:
        from workflow_lib.formats.media.images import list_referenced_files

        return list_referenced_files(self.reader(path, str(path)))

    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.media.images import read_image_folder_rows

        return (
            read_image_folder_rows(reader.path, self.encoding, reader.counts)
            if reader.path.is_dir()
            else super().read_rows(reader)
        )

    def build_schema(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.rows.media import ImageSchema

        shape = ImageSchema(fields, self, reader.class_labels)
        shape.root = Path(self.image_root).expanduser() if self.image_root else reader.path.parent
        return shape


@FORMATS.register("time_series")
class SeriesSettings(MediaFileSettings):
    time_axis: Literal[0, 1] | None = None
    """For several channels: 0 where each inner list is a time step, 1 (the default) where it is a channel."""

    def build_schema(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.rows.media import SeriesSchema

        shape = SeriesSchema(fields, self, reader.class_labels)
        shape.time_axis = self.time_axis
        return shape


@FORMATS.register("graph")
class GraphSettings(MediaFileSettings):
    def build_schema(self, fields: Any, reader: Any) -> Any:
        from workflow_lib.formats.rows.media import GraphSchema

        return GraphSchema(fields, self, reader.class_labels)
