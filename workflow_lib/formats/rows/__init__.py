"""The formats whose records are rows with named fields: JSON, CSV, Excel, Parquet and Hugging Face datasets.

The format decides how a file becomes rows (jsonl.py, delimited.py, spreadsheet.py, arrow.py), and exports.py adapts
the layouts of annotation tools. The rows' fields decide which `RowSchema` turns them into records (texts.py, tagged.py,
chat.py, media.py). Start with reader.py, which joins these.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import iter_visible_files, list_dir
from workflow_lib.core.settings import Settings
from workflow_lib.formats.base import FORMATS, Entry, TextColumns
from workflow_lib.formats.entities import SpanSettings, TagSettings
from workflow_lib.formats.labels import read_label_file
from workflow_lib.sources.text import uncompressed_suffix

if TYPE_CHECKING:
    from workflow_lib.formats.rows.reader import RowReader
    from workflow_lib.formats.rows.schema import FieldFinder, RowSchema

RecordKind = Literal["entities", "text", "labels", "examples", "conversations", "preferences"]
"""What a row can hold. `entities` is text with named entities, `text` is plain text, `labels` is text with a class,
`examples` are inputs with a target text, and `preferences` are a chosen and a rejected reply."""
ARROW_SUFFIXES = (".arrow", ".parquet")


class FieldNames(Settings):
    """The `fields` block, which names the field of a row that plays each role, where the usual names do not fit."""

    text: str | None = None
    """The field with running text. By default `text`, `sentence`, `content` or the like."""
    words: str | None = None
    """The field with the list of words. By default `tokens` or `words`."""
    tags: str | None = None
    """The field with a tag for each word. By default `ner_tags`, `tags`, `labels` or the like."""
    spans: str | None = None
    """The field with the entities' spans. By default `spans`, `entities`, `label` or the like."""
    sentence: str | None = None
    """In a table with a word on each row, the column that names the sentence. By default `sentence_id` or the like."""
    document: str | None = None
    """The field with the document's id. By default `document`, `doc_id` or the like, or for running text `id`."""
    text_pair: str | None = None
    """The field with the second text of a pair. By default `sentence2`, `hypothesis` or the like."""
    label: str | None = None
    """The field with a text's class. By default `label` or `class`."""
    target: str | None = None
    """The field with the text that the model should produce. By default `target`, `summary` or `answer`."""
    messages: str | None = None
    """The field with a list of messages. By default `messages` or `conversations`."""
    system: str | None = None
    """The field with the system message, if that is not among the messages."""
    prompt: str | None = None
    """The field with the user's message. By default `instruction` or `prompt`."""
    input: str | None = None
    """The field with text that follows the prompt after a blank line, as in Alpaca."""
    history: str | None = None
    """The field with earlier exchanges, as `[user, assistant]` pairs."""
    response: str | None = None
    """The field with the assistant's reply. By default `output`, `response` or `completion`."""
    reasoning: str | None = None
    """The field with the assistant's reasoning before its last reply."""
    chosen: str | None = None
    """The field with the preferred reply, or the whole preferred conversation."""
    rejected: str | None = None
    """The field with the rejected reply, or the whole rejected conversation."""
    tools: str | None = None
    """The field with the definitions of the tools that the assistant may call."""
    caption: str | None = None
    """The field that describes an image, series or graph. By default `caption` or `description`, or else a response
    or label."""
    image: str | None = None
    """The field with an image, its path, or a list of either. By default `image`, `file_name` or the like."""
    series: str | None = None
    """The field with a time series. By default `timeseries`, `series` or `ts`."""
    smiles: str | None = None
    """The field with a molecule as a SMILES string."""
    nodes: str | None = None
    """The field with a number, or a list of numbers, for each node of a graph. By default `nodes` or `node_feat`."""
    edges: str | None = None
    """The field with pairs of node numbers, from 0. A field called `edge_index` holds two lists: sources, targets."""


class RowSettings(TagSettings, SpanSettings):
    """The base class of formats that are read as rows. A subclass implements `read_rows`."""

    arrow_batch_size: ClassVar[int] = 1000
    """How many rows of an Arrow or Parquet file are read at a time."""

    holds: RecordKind | None = None
    """The kind of record that each row holds. By default it is guessed from the fields."""
    fields: FieldNames = FieldNames()
    """Which field of a row plays each role, where the usual names do not fit."""
    roles: dict[str, Literal["system", "user", "assistant", "tool"]] = Field(default_factory=dict)
    """Maps further speaker names to roles, such as `{patient: user, doctor: assistant}`."""
    tag_names: Annotated[list[str] | None, BeforeValidator(read_label_file)] = None
    """The names of tags or labels that are given as numbers, from 0: a list, or a file such as `label2id.json`.
    `ClassLabel` needs none."""
    annotator: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """In a Label Studio export, the id or email address of the only annotator to read. By default each task's ground
    truth is read, or else its commonest and then its latest annotation."""

    def reader(self, path: Path, name: str) -> "RowReader":
        """Returns a reader for the file at `path`, which records and messages call `name`."""
        from workflow_lib.formats.rows.reader import RowReader

        return RowReader(path, name, self)

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields the rows of the reader's file. A row that cannot be decoded is yielded as a `BadRow`."""
        raise NotImplementedError

    def build_schema(self, fields: "FieldFinder", reader: "RowReader") -> "RowSchema | None":
        """Returns the schema if the format determines it, or None to let the reader choose one from the fields."""
        return None


@FORMATS.register("json")
@FORMATS.register("jsonl")
class JsonSettings(RowSettings):
    """The settings of files that hold one JSON record per line, or one JSON array of records."""

    @property
    def span_lines(self) -> int | None:
        """A file of JSON Lines is cut."""
        return self._get_utf8_span_lines()

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields each JSON value of the reader's file, or each item if the file is one array."""
        from workflow_lib.formats.rows.jsonl import is_json_lines, read_json_lines, read_json_stream

        reader.rows_have_spans = bool(reader.span) or is_json_lines(reader.path, reader.name, self.encoding)
        if reader.rows_have_spans:
            return read_json_lines(reader, self.encoding)
        return read_json_stream(reader.path, reader.name, self.encoding)


@FORMATS.register("dict_lines")
class DictLineSettings(RowSettings):
    """The settings of files that hold one Python dict literal per line."""

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields the Python literal on each non-blank line of the reader's file, or a `BadRow` if it is not one."""
        from workflow_lib.formats.rows.jsonl import read_literal_rows

        return read_literal_rows(reader.path, reader.name, self.encoding)


class TableSettings(RowSettings):
    """The base class of formats whose rows are cells under a header."""

    columns: list[str] | None = None
    """The names of the columns, for a file that has no header."""


@FORMATS.register("xlsx")
class ExcelSettings(TableSettings):
    """The settings of Excel workbooks."""

    sheet: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """The sheet to read. By default the only one with a known column, or the one that is named like the split."""

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields each row as a dict by lower-case column name."""
        from workflow_lib.formats.rows.spreadsheet import read_sheet_rows

        return read_sheet_rows(reader.path, reader.name, self, reader.counts)


@FORMATS.register("csv")
@FORMATS.register("tsv")
class CsvSettings(TableSettings):
    """The settings of CSV and TSV files."""

    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character between cells. By default a comma, semicolon, tab or bar, whichever the header has."""
    quoting: bool = True
    """Whether double quotes enclose cells. Set it to false if they are ordinary text, as in many TSV files."""

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields each row as a dict by lower-case column name, or as a `BadRow` if its cells do not fit the header."""
        from workflow_lib.formats.rows.delimited import read_csv_rows

        return read_csv_rows(reader.path, reader.name, self, reader.counts)


@FORMATS.register("parquet")
@FORMATS.register("hf")
class ArrowSettings(RowSettings):
    """The settings of Parquet files, and of Hugging Face datasets from the hub or from `save_to_disk`."""

    @property
    def span_lines(self) -> int | None:
        """A Parquet file is cut between row groups."""
        return self.shard_samples

    def list_files(self, source: Path) -> list[Path]:
        """Returns the file, or a folder's Arrow and Parquet files. Raises for a folder that holds several splits."""
        return _find_arrow_files(source) if source.is_dir() else [source]

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields each row as a dict, and fills `reader.class_labels` with the names of each `ClassLabel` column."""
        from workflow_lib.formats.rows.arrow import read_arrow_rows
        from workflow_lib.formats.text_columns import read_table_texts

        def read_columns(lines: Array, rows: Any) -> TextColumns | None:
            return read_table_texts(lines, rows, fields, reader.counts) if (fields := reader.text_fields) else None

        reader.rows_have_spans, batch_size = True, reader.settings.arrow_batch_size
        return read_arrow_rows(reader.path, reader.name, reader.class_labels, batch_size, reader.span, read_columns)


def _find_arrow_files(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        subfolders = ", ".join(str(path) for path in list_dir(folder) if path.is_dir())
        raise ShardlineError(f"{folder} holds several splits. For each split, name one of these folders: {subfolders}.")
    tables = (path for path in iter_visible_files(folder) if path.suffix.lower() in ARROW_SUFFIXES)
    return [path for path in tables if not path.name.startswith("cache-")]  # `Dataset.map` leaves cache files


class AutoFormatSettings(CsvSettings):
    """The base class of formats that read each file as CSV, Arrow or JSON, according to its suffix."""

    def list_files(self, source: Path) -> list[Path]:
        """Returns a folder's Arrow and Parquet files if it has any, and else all the source's files."""
        return (_find_arrow_files(source) if source.is_dir() else []) or super().list_files(source)

    def read_rows(self, reader: "RowReader") -> Iterator[Entry[Any]]:
        """Yields rows as CSV for `.csv` and `.tsv`, as Arrow for its suffixes and hub datasets, and else as JSON."""
        suffix = uncompressed_suffix(reader.name)
        if suffix in (".csv", ".tsv"):
            return super().read_rows(reader)
        is_hub_split = reader.name.startswith("hf://") and suffix not in (".json", ".jsonl", ".ndjson")
        container = ArrowSettings if suffix in ARROW_SUFFIXES or is_hub_split else JsonSettings
        return container.model_construct(encoding=self.encoding).read_rows(reader)  # type: ignore[call-arg]


@FORMATS.register("alpaca")
@FORMATS.register("sharegpt")
@FORMATS.register("messages")
class ChatSettings(AutoFormatSettings):
    """The settings of conversations or preference pairs. The three names read alike, since the fields decide."""

    @property
    def span_lines(self) -> int | None:
        """A file of JSON Lines or Parquet is cut."""
        return self._get_utf8_span_lines()
