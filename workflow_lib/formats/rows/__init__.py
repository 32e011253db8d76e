"""Records with named fields. A format says what file they come in, and their fields say what they hold."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import iter_visible_files, list_dir
from workflow_lib.core.settings import Settings
from workflow_lib.formats.base import FORMATS, Entry, Reader
from workflow_lib.formats.entities import TagSettings
from workflow_lib.formats.labels import read_label_file
from workflow_lib.sources.text import uncompressed_suffix

RecordKind = Literal["entities", "text", "labels", "examples", "conversations", "preferences"]
ARROW_SUFFIXES = (".arrow", ".parquet")


class FieldNames(Settings):
    text: str | None = None
    """Running text. By default `text`, `sentence`, `content` or the like."""
    words: str | None = None
    """The list of words. By default `tokens` or `words`."""
    tags: str | None = None
    """A tag for each word. By default `ner_tags`, `tags`, `labels` or the like."""
    spans: str | None = None
    """The entities. By default `spans`, `entities`, `label` or the like."""
    document: str | None = None
    """The document's id. By default `document`, `doc_id` or the like, or for running text `id`."""
    text_pair: str | None = None
    """The second text of a pair. By default `sentence2`, `hypothesis` or the like."""
    label: str | None = None
    """A text's class. By default `label` or `class`."""
    target: str | None = None
    """The text that should come out. By default `target`, `summary` or `answer`."""
    messages: str | None = None
    """A list of messages. By default `messages` or `conversations`."""
    system: str | None = None
    """The system message, where it is not among the messages."""
    prompt: str | None = None
    """The user's message. By default `instruction` or `prompt`."""
    input: str | None = None
    """What follows the prompt after a blank line, as in Alpaca."""
    history: str | None = None
    """Earlier `[user, assistant]` exchanges."""
    response: str | None = None
    """The assistant's reply. By default `output`, `response` or `completion`."""
    reasoning: str | None = None
    """What the assistant thought before its last reply."""
    chosen: str | None = None
    """The better reply, or the whole better conversation."""
    rejected: str | None = None
    """The worse one."""
    tools: str | None = None
    """Tool definitions."""
    caption: str | None = None
    """What is said of an image, series or graph. By default `caption`, `description`, or else a response or label."""
    image: str | None = None
    """An image, its path, or a list of those. By default `image`, `file_name` or the like."""
    series: str | None = None
    """By default `timeseries`, `series` or `ts`."""
    smiles: str | None = None
    """A molecule."""
    nodes: str | None = None
    """A number, or a list of them, for each node. By default `nodes` or `node_feat`."""
    edges: str | None = None
    """Pairs of node numbers, from 0. As `edge_index`, two lists: from, and to."""


class RowSettings(TagSettings):
    arrow_batch_size: ClassVar[int] = 1000
    """Of an Arrow or Parquet file."""

    holds: RecordKind | None = None
    """What a record is. By default, what its fields suggest."""
    fields: FieldNames = FieldNames()
    roles: dict[str, Literal["system", "user", "assistant", "tool"]] = Field(default_factory=dict)
    """What further speakers' names mean, such as `{patient: user, doctor: assistant}`."""
    tag_names: Annotated[list[str] | None, BeforeValidator(read_label_file)] = None
    """What tags or labels that are numbers mean, from 0: a list, or a file. `ClassLabel` fields need none."""

    def reader(self, path: Path, name: str) -> Reader[Any]:
        from workflow_lib.formats.rows.reader import RowReader

        return RowReader(path, name, self)

    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        """Of the reader's file: each a dict, or else a `BadRow`."""
        raise NotImplementedError

    def build_schema(self, fields: Any, reader: Any) -> Any:
        """Where the format itself says what its rows hold."""
        return None


@FORMATS.register("json")
@FORMATS.register("jsonl")
class JsonSettings(RowSettings):
    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.rows.jsonl import read_json_rows

        return read_json_rows(reader.path, reader.name, self.encoding)


@FORMATS.register("dict_lines")
class DictLineSettings(RowSettings):
    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.rows.jsonl import read_literal_rows

        return read_literal_rows(reader.path, reader.name, self.encoding)


@FORMATS.register("csv")
@FORMATS.register("tsv")
class CsvSettings(RowSettings):
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """By default a comma, semicolon, tab or bar, whichever the header has."""
    quoting: bool = True
    """False where quotation marks are only text, as in many TSV files."""
    columns: list[str] | None = None
    """Their names, for a file with no header."""

    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.rows.delimited import read_csv_rows

        return read_csv_rows(reader.path, reader.name, self, reader.counts)


@FORMATS.register("parquet")
@FORMATS.register("hf")
class ArrowSettings(RowSettings):
    def list_files(self, source: Path) -> list[Path]:
        return _find_arrow_files(source) if source.is_dir() else [source]

    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        from workflow_lib.formats.rows.arrow import read_arrow_rows

        return read_arrow_rows(reader.path, reader.name, reader.class_labels, reader.settings.arrow_batch_size)


def _find_arrow_files(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        inside = ", ".join(str(path) for path in list_dir(folder) if path.is_dir())
        raise ShardlineError(f"{folder} holds several splits. Give each of yours one of its folders: {inside}.")
    tables = (path for path in iter_visible_files(folder) if path.suffix.lower() in ARROW_SUFFIXES)
    return [path for path in tables if not path.name.startswith("cache-")]  # what `Dataset.map` leaves


class AutoFormatSettings(CsvSettings):
    """Rows in whichever kind of file its name says."""

    def list_files(self, source: Path) -> list[Path]:
        return (_find_arrow_files(source) if source.is_dir() else []) or super().list_files(source)

    def read_rows(self, reader: Any) -> Iterator[Entry[Any]]:
        suffix = uncompressed_suffix(reader.name)
        if suffix in (".csv", ".tsv"):
            return super().read_rows(reader)
        container = ArrowSettings if suffix in ARROW_SUFFIXES or reader.name.startswith("hf://") else JsonSettings
        return container.model_construct(encoding=self.encoding).read_rows(reader)  # type: ignore[call-arg]


@FORMATS.register("alpaca")
@FORMATS.register("sharegpt")
@FORMATS.register("messages")
class ChatSettings(AutoFormatSettings):
    """Conversations or preference pairs."""
