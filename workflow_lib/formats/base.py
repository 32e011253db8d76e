"""The base classes of every format: `DatasetSettings` for a dataset's config block, and `Reader` for one raw file.

A reader's problems go into `Findings`, a list of errors and warnings, so that one pass reports them all.
"""

import codecs
import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, SerializeAsAny, model_validator

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import RecordContent
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import format_location
from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import Settings, raise_validation_errors
from workflow_lib.formats.generated_splits import SplitRatios
from workflow_lib.formats.labels import read_label_types
from workflow_lib.shards.duplicates import DuplicatePolicy
from workflow_lib.shards.validation import ValidationRules
from workflow_lib.sources.archives import is_archive
from workflow_lib.sources.settings import HubSplit, Source, Sources, SplitName
from workflow_lib.sources.spans import Span
from workflow_lib.tagging.schemes import TagScheme

if TYPE_CHECKING:
    import pyarrow

TRAIN_SPLIT = "train"
"""The name of the split that is trained on."""
DOCUMENT_KEY = "document"
"""The key of the document id in `Parsed.metadata`."""
EMPTY_RECORD = "empty record"
"""The key in `Reader.counts` for records with no text and no entities, which are left out since that loses nothing."""
UNANNOTATED_TASK = "unannotated task"
"""The key in `Reader.counts` for the texts of an annotation tool's export that nobody has finished annotating."""

_VALIDATION_KEYS = ("max_rejected", "duplicates", "leaks", "similarity", "sensitive")

Raw = TypeVar("Raw")


@dataclass(frozen=True, slots=True)
class Entry(Generic[Raw]):
    """One record of a raw file that has been located but not yet parsed."""

    line: int
    """The line where the record starts, or its number from 1 in a file that has no lines."""
    raw: Raw
    """The record as the file has it, such as a row or a sentence's lines, in the type that its reader chose."""
    item: str | None = None
    """The record's name within a folder or a tar."""
    media_bytes: int = 0
    """An estimate of the bytes of media that the record adds to a shard."""
    same_shard_as_previous: bool = False
    """Whether the record must share a shard with the one before, as the steps of an episode do."""


class TextColumns(NamedTuple):
    """Holds many records of plain text in Arrow arrays. As an entry's `raw`, it stands for all of their entries."""

    lines: Array
    texts: "pyarrow.Array"
    documents: "pyarrow.Array"
    """Each record's document id, or null."""


class TextFields(NamedTuple):
    """Names the fields from which `TextColumns` are read, as the file spells them."""

    text: str
    document: str | None
    has_integer_ids: bool
    """Whether the document ids are integers, and not strings."""

    @property
    def names(self) -> list[str]:
        """The text's field, and then the document's if there is one."""
        return [self.text] if self.document is None else [self.text, self.document]


class Parsed(NamedTuple):
    """The result of parsing one entry."""

    content: RecordContent
    """What the record holds, such as a text with its entities or a conversation."""
    metadata: Mapping[str, Any]
    """The values that `group_by` may name: `document` if it is known, and the record's other fields."""


class Reader(ABC, Generic[Raw]):
    """Reads one raw file in two steps, `entries` and `parse`, so that a job can skip other jobs' records cheaply."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        """The file's name in messages."""
        self.counts = Counter[str]()
        """How many things `entries` skipped or treated specially, keyed by a singular noun such as "comment"."""
        self.scheme: TagScheme | None = None
        """The tag scheme of a file of tags. It is set once `entries` has yielded its first entry."""
        self.span: Span | None = None
        """The run of lines that `entries` is limited to, in a reader from `for_span`."""
        self.may_yield_columns = False
        """Whether the caller of `entries` takes entries that hold `TextColumns`, which it does not pass to `parse`."""

    @abstractmethod
    def entries(self) -> Iterator[Entry[Raw]]:
        """Yields each record unparsed. Raises `UnreadableFileError` if the file as a whole cannot be read."""

    @abstractmethod
    def parse(self, entry: Entry[Raw], findings: Findings) -> Parsed | None:
        """Parses one entry. Returns None only after adding an error to `findings`."""

    @abstractmethod
    def describe(self) -> str:
        """Returns a phrase on what was detected, such as columns and tag scheme. Call it after reading the file."""

    def read_head(self) -> int | None:
        """Detects the file's layout for `for_span`, and returns the last line that this depends on.

        Returns None if the file can only be read whole.
        """
        return None

    def for_span(self, span: Span) -> Self:
        """Returns a reader of only this run of lines. Call `read_head` first."""
        reader = copy.copy(self)
        reader.span, reader.counts = span, Counter()
        return reader

    def find_content_error(self, content: RecordContent) -> str | None:
        """Runs slow checks on a record and returns the error, if any. Only the job that keeps the record calls it."""
        return None

    def place(self, entry: Entry[Raw]) -> str:
        """Returns the entry's location for messages, such as `train.tsv:12`."""
        return format_location(self.name, entry.line, entry.item)

    def get_raw_record(self, entry: Entry[Raw]) -> Any:
        """Returns what `rejects.jsonl` stores for a rejected entry."""
        return entry.raw


def _check_has_split(splits: dict[str, Any]) -> dict[str, Any]:
    if not splits:
        raise ValueError("name at least one split, such as `train: data/train.tsv`")
    return splits


def _check_parts(parts: Any) -> Any:
    if parts != "auto" and not (str(parts).isdecimal() and int(parts)):
        raise ValueError("give a whole number from 1, or `auto`")
    return parts


def _check_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"'{encoding}' is not a text encoding. Try utf-8, cp1252 or gb18030") from None
    return encoding


class DatasetSettings(Settings):
    """One dataset's block in the config. Each format subclasses it to add settings and to supply a reader."""

    fetches_whole_repository: ClassVar[bool] = False
    """Whether a hub dataset is downloaded as its repository's files, and not as one table."""
    local_only_error: ClassVar[str | None] = None
    """The error message for a URL or hub source, in a format that reads only local paths."""
    allows_empty_files: ClassVar[bool] = False
    """Whether a file without records is only a warning, since the format's tools write such files."""
    makes_up_ids: ClassVar[bool] = False
    """Whether a document that has no id in its file gets one, so that the ids mean nothing to the user."""
    _split: str | None = None

    format: str
    """The format of the raw files. By default it is detected, as `shardline validate` does."""
    splits: Annotated[dict[SplitName, Sources], AfterValidator(_check_has_split)]
    """Each split's source: a file, a folder, a pattern such as `web/*.jsonl`, `s3://...`, `{url, sha256}`,
    `{hub, split}`, or a list of these. `train` is trained on, and the other splits are scored."""
    divide: SplitRatios | None = None
    """Generates splits from `train`, or from the only split, in these ratios: `8,1,1` or
    `{train: 9, validation: 1}`."""
    group_by: str | None = None
    """Groups records by `document`, or by a field such as `meta.patient`. `divide`, the leak checks and the bootstrap
    treat each group as one unit."""
    labels: Annotated[list[str] | None, BeforeValidator(read_label_types)] = None
    """Every label that may occur, as a list or a file with one label a line. By default, the train split's labels."""
    unlabelled: bool = False
    """For `data.apply_to` alone: lets words have no tags, pairs of texts no label, and conversations no reply."""
    on_error: Literal["fail", "skip"] = "fail"
    """What to do with a bad record. `skip` counts the record and writes it to its split's `rejects.jsonl`."""
    max_rejected: PositiveFloat = 0.01
    """How many records `on_error: skip` may skip: a fraction if below 1, or else a count."""
    duplicates: DuplicatePolicy = "warn"
    """What to do with a record that occurs twice in a split. `drop` trains on the first copy only."""
    leaks: DuplicatePolicy = "drop"
    """What to do with a text or group that occurs in two splits. `drop` leaves it out of training; `warn` keeps it."""
    similarity: Annotated[float, Field(ge=0.5, le=1, strict=True)] | None = None
    """Makes `duplicates` and `leaks` act on near copies too: texts that share this much of their word trigrams, from
    0.5 to 1. A held-out text inside a training document is then a leak as well."""
    sensitive: bool = False
    """Keeps the dataset's text out of logs and reports, makes its files private, and removes its staged copies."""
    license: str | None = None
    """The data's licence, such as `cc-by-4.0`, for the model card."""
    parts: Annotated[PositiveInt | Literal["auto"], BeforeValidator(_check_parts)] = "auto"
    """How many parallel jobs share the train split. `auto` gives a split one for each 500 MB of local files, up to 64.
    The other splits always go by their size, up to this number. The shards and their keys do not depend on it."""
    shard_samples: PositiveInt = 10_000
    """The most records in a shard, and the number of lines in a piece of a file."""
    shard_mb: PositiveFloat = 384
    """A shard also ends once it holds this many megabytes of media. An episode is never split between shards."""

    extra: dict[str, Any] = Field(default_factory=dict)
    """The options of a format that a plugin adds, which that plugin's code reads. Built-in formats refuse it."""

    @model_validator(mode="after")
    def _check_sources_and_divide(self) -> Self:
        for split, sources in self.splits.items():
            if self.local_only_error and not all(isinstance(source, str) for source in sources):
                raise_validation_errors({("splits", split): self.local_only_error})
        if self.divide and len(self.splits) > 1:
            if TRAIN_SPLIT not in self.splits:
                raise_validation_errors({("divide",): "needs one split to divide. Call it `train`."})
            if clashes := sorted(self.divide.keys() & self.splits.keys() - {TRAIN_SPLIT}):
                message = f"would make `{clashes[0]}`, which `splits` gives already. Remove it from one of the two."
                raise_validation_errors({("divide",): message})
        return self

    def _get_split_to_divide(self) -> str:
        return TRAIN_SPLIT if TRAIN_SPLIT in self.splits else next(iter(self.splits))

    @property
    def sources(self) -> dict[str, list[Source]]:
        """The sources of every split. A split that `divide` generates has the sources of the divided split."""
        if not self.divide:
            return self.splits
        others = dict(self.splits)
        return dict.fromkeys(self.divide, others.pop(self._get_split_to_divide())) | others

    @property
    def checks(self) -> ValidationRules:
        """The settings that the `validate` stage needs, such as what to do with duplicates and leaks."""
        rules = {key: getattr(self, key) for key in _VALIDATION_KEYS}
        return ValidationRules(labels_declared=self.labels is not None, **rules)

    @property
    def span_lines(self) -> int | None:
        """How many lines or rows are cut from a file as one piece, or None in a format that reads only whole files."""
        return None

    def reports_files(self, split: str | None) -> bool:
        """Returns whether a split reports what is no record. Of those that `divide` generates, only the first does."""
        return not self.divide or split not in self.divide or split == next(iter(self.divide))

    def for_split(self, split: str) -> Self:
        """Returns a copy that knows which split it reads, for sources that hold several splits themselves."""
        settings = self.model_copy()
        settings._split = self._get_split_to_divide() if self.divide and split in self.divide else split
        return settings

    def get_source_split(self, source: str) -> str | None:
        """Returns which of the splits inside `source` to read: a hub source's `split`, or else this split's own name.

        On settings that did not come from `for_split` it returns None, which means all.
        """
        hubs = [hub for hub in self.splits.get(self._split or "", ()) if isinstance(hub, HubSplit)]
        return next((hub.split for hub in hubs if hub.public_url == source), self._split)

    def for_conversion(self) -> Self:
        """Returns a copy without the settings that affect no shard.

        A change to another split, or to a validation rule, then does not rerun the conversion.
        """
        defaults = {key: DatasetSettings.model_fields[key].default for key in (*_VALIDATION_KEYS, "license")}
        hubs = [hub for hub in self.splits.get(self._split or "", ()) if isinstance(hub, HubSplit)]
        return self.model_copy(update={"splits": {self._split: hubs} if hubs else {}, "parts": 1, **defaults})

    def resolve_path(self, source: str) -> Path:
        """Returns the path that a source in the config names."""
        return Path(source).expanduser()

    def unpacks(self, path: Path, name: str) -> bool:
        """Returns whether a file is an archive whose members are to be read. Formats that read in place unpack none."""
        return not self.local_only_error and is_archive(path, name)

    def list_files(self, source: Path) -> list[Path]:
        """Returns every file that is needed to read `source`, which is a file or a folder."""
        return list_visible_files(source) if source.is_dir() else [source]

    def list_sidecar_files(self, path: Path) -> Iterable[Path]:
        """Returns the files that are read along with `path`, such as the images that a table names.

        They are too many for `list_files`, and count in the digest of `path`.
        """
        return ()

    def check_across_files(self, files: Sequence[Path], findings: Findings) -> None:
        """Adds to `findings` the errors that show only when all of a split's files are compared."""

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        """Returns a reader for one file, or None for a file that another file's reader reads, such as an index.

        `name` is the file's name or URL as records and messages give it, which differs from `path` for a download.
        """
        raise NotImplementedError


class TextFileSettings(DatasetSettings):
    """The base class of formats that are read from text files."""

    encoding: Annotated[str, AfterValidator(_check_encoding)] = "utf-8"
    """The encoding of text files that have no byte-order mark."""

    def _get_utf8_span_lines(self) -> int | None:
        """In other encodings, a span from the middle of a file may not be decoded as it is within the whole."""
        return self.shard_samples if codecs.lookup(self.encoding).name == "utf-8" else None


def list_paired_files(paths: Sequence[Path], suffixes: tuple[str, str], hint: str) -> list[Path]:
    """Returns each path with both suffixes, sorted. Raises an error that ends in `hint` if one of a pair is missing."""
    for path in paths:
        if path.suffix not in suffixes and path.suffix.lower() in suffixes:
            raise ShardlineError(f"{path} has a suffix in capitals. Rename it to {path.stem}{path.suffix.lower()}.")
    pairs = sorted({path.with_suffix(suffix) for path in paths for suffix in suffixes})
    if missing := [path for path in pairs if not path.is_file()]:
        raise ShardlineError(f"{missing[0]} is missing. {hint}")
    return pairs


FORMATS = Registry[DatasetSettings]("workflow_lib.formats", key="format")
"""The settings class of each format, by the name that a dataset's `format` gives."""
AnyDataset = Annotated[SerializeAsAny[DatasetSettings], BeforeValidator(FORMATS.parse)]
"""A pydantic field type that validates a dataset's block with the class that its `format` names."""
