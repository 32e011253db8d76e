"""Records with named fields: JSON lines, and Hugging Face datasets."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import children
from workflow_lib.core.settings import Settings
from workflow_lib.formats.base import FORMATS, Reader
from workflow_lib.formats.entities import TagSettings
from workflow_lib.formats.labels import read_label_file


class FieldNames(Settings):
    words: str | None = None
    """The list of words. By default `tokens` or `words`."""
    tags: str | None = None
    """A tag for each word. By default `ner_tags`, `tags`, `labels` or the like."""
    text: str | None = None
    """Running text. By default `text`."""
    spans: str | None = None
    """The entities. By default `spans`, `entities`, `label` or the like."""
    document: str | None = None
    """The document's id. By default `document`, `doc_id` or the like, or for running text `id`."""


class RowSettings(TagSettings):
    fields: FieldNames = FieldNames()
    tag_names: Annotated[list[str] | None, BeforeValidator(read_label_file)] = None
    """What tags that are numbers mean, from 0: a list, or a file with one a line. `ClassLabel` tags need none."""


@FORMATS.register("jsonl")
class JsonlSettings(RowSettings):
    def reader(self, path: Path, name: str) -> Reader[Any]:
        from workflow_lib.formats.rows.jsonl import JsonlReader

        return JsonlReader(path, name, self)


@FORMATS.register("hf")
class HfSettings(RowSettings):
    def files_of(self, source: Path) -> list[Path]:
        if (source / "dataset_dict.json").is_file():
            inside = ", ".join(str(path) for path in children(source) if path.is_dir())
            raise ShardlineError(f"{source} holds several splits. Give each of yours one of its folders: {inside}.")
        if not source.is_dir():
            return [source]
        tables = (path for path in super().files_of(source) if path.suffix in (".arrow", ".parquet"))
        return [path for path in tables if not path.name.startswith("cache-")]  # what `Dataset.map` leaves

    def reader(self, path: Path, name: str) -> Reader[Any]:
        from workflow_lib.formats.rows.arrow import ArrowReader

        return ArrowReader(path, name, self)
