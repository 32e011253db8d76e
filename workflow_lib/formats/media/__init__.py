"""The `images`, `time_series` and `graph` formats: media with text, from JSON, CSV, Parquet or Hugging Face datasets.

The rows are parsed by the schemas in rows/media.py. images.py here adds folders of images with caption files.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir
from workflow_lib.formats.base import FORMATS, Entry
from workflow_lib.formats.rows import ARROW_SUFFIXES, AutoFormatSettings
from workflow_lib.sources.text import uncompressed_suffix

if TYPE_CHECKING:
    from workflow_lib.formats.rows.reader import RowReader
    from workflow_lib.formats.rows.schema import FieldFinder, RowSchema

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", *ARROW_SUFFIXES)
"""The suffixes of the files in a folder of images that may be a table of rows."""
CAPTION_TABLE_NAMES = ("metadata", "captions", "annotations")
"""The names, without suffix, of a table that lists the captions of its folder's images."""


def _is_caption_table(name: str) -> bool:
    return uncompressed_suffix(name) in TABLE_SUFFIXES and name.lower().partition(".")[0] in CAPTION_TABLE_NAMES


def is_download_log(path: Path) -> bool:
    """Returns whether this is img2dataset's table of what it tried to download into the folder of the same name."""
    return path.suffix == ".parquet" and path.with_suffix("").is_dir()


class MediaFileSettings(AutoFormatSettings):
    """The base class of formats whose rows hold media. Such rows are large, so few are read at a time."""

    arrow_batch_size = 32
    """How many rows of an Arrow or Parquet file are read at a time."""


@FORMATS.register("images")
class ImageSettings(MediaFileSettings):
    """The settings of a dataset of images with text: a table of images or paths, or a folder with caption files."""

    image_root: str | None = None
    """The folder that a table's image paths are relative to. By default, the table's folder."""
    check_images: bool = True
    """Decodes every image in full, so that damage is found before training. If false, only headers are read."""

    def list_files(self, source: Path) -> list[Path]:
        """Returns a folder's caption table or Arrow files. A folder without either is returned as one file."""
        if not source.is_dir():
            return [source]
        tables = list_dir(source, lambda name: uncompressed_suffix(name) in TABLE_SUFFIXES and not name.startswith("."))
        if captions := [path for path in tables if _is_caption_table(path.name)]:
            if len(captions) > 1:
                raise ShardlineError(f"{source} has both {captions[0].name} and {captions[1].name}. Name one of them.")
            return captions
        if any(is_download_log(path) for path in tables):
            return [source]
        if any(path.suffix in ARROW_SUFFIXES or path.name == "dataset_dict.json" for path in tables):
            return super().list_files(source)
        for folder in filter(Path.is_dir, list_dir(source)):
            if nested := list_dir(folder, _is_caption_table):
                raise ShardlineError(f"{source} has its captions in {nested[0]}. Name each such folder as a split.")
        return [source]

    def list_sidecar_files(self, path: Path) -> Iterable[Path]:
        """Returns the files in a folder, or the images that a table names, so that a change to one is noticed."""
        from workflow_lib.formats.media.images import list_referenced_files

        return list_referenced_files(self.reader(path, str(path)))

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields a row for each image of a folder with caption files, or else the table's rows."""
        from workflow_lib.formats.media.images import read_image_folder_rows

        return read_image_folder_rows(reader) if reader.path.is_dir() else super().read_rows(reader)

    def build_schema(self, fields: "FieldFinder", reader: "RowReader") -> "RowSchema":
        """Returns the schema for rows of images, whose paths are relative to `image_root` or else the file's folder."""
        from workflow_lib.formats.rows.media import ImageSchema

        schema = ImageSchema(fields, self, reader.class_labels)
        schema.root = Path(self.image_root).expanduser() if self.image_root else reader.path.parent
        return schema


@FORMATS.register("time_series")
class SeriesSettings(MediaFileSettings):
    """The settings of a table with a time series and text in each row."""

    time_axis: Literal[0, 1] | None = None
    """For a series of several channels: 0 if each inner list is a time step, or 1 if it is a channel. Unset,
    the lists are channels, and a series with more channels than steps is refused."""

    def build_schema(self, fields: "FieldFinder", reader: "RowReader") -> "RowSchema":
        """Returns the schema that reads each row as a time series with text, using `time_axis`."""
        from workflow_lib.formats.rows.media import SeriesSchema

        schema = SeriesSchema(fields, self, reader.class_labels)
        schema.time_axis = self.time_axis
        return schema


@FORMATS.register("graph")
class GraphSettings(MediaFileSettings):
    """The settings of a table with text and a graph in each row, as SMILES or as nodes and edges."""

    def build_schema(self, fields: "FieldFinder", reader: "RowReader") -> "RowSchema":
        """Returns the schema that reads each row as a graph with text."""
        from workflow_lib.formats.rows.media import GraphSchema

        return GraphSchema(fields, self, reader.class_labels)
