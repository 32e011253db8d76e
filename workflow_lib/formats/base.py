"""What every format shares: a dataset's settings, and the reader's interface."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from workflow_lib.core.content import RecordContent
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import format_location
from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import Settings, raise_validation_errors
from workflow_lib.formats.generated_splits import SplitRatios
from workflow_lib.formats.labels import read_label_types
from workflow_lib.shards.checks import DuplicatePolicy
from workflow_lib.shards.validation import ValidationRules
from workflow_lib.sources.settings import HubSplit, Source, Sources, SplitName
from workflow_lib.tagging.schemes import TagScheme

TRAIN_SPLIT = "train"
DOCUMENT_KEY = "document"
EMPTY_RECORD = "empty record"
"""One with no text and no entities. It is counted and left out, which loses nothing."""

Raw = TypeVar("Raw")


@dataclass(frozen=True, slots=True)
class Entry(Generic[Raw]):
    line: int
    raw: Raw
    item: str | None = None
    """Its name, where the raw file is a folder or a tar."""
    media_bytes: int = 0
    """About the bytes of media that it adds to a shard."""
    same_shard_as_previous: bool = False
    """Whether it must share a shard with the entry before it."""


class Parsed(NamedTuple):
    content: RecordContent
    metadata: Mapping[str, Any]
    """What `group_by` may name: `document` where that is known, and the record's other fields."""


class Reader(ABC, Generic[Raw]):
    """Reads one file in two steps, so that a job can pass over other jobs' records cheaply."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        """What messages call the file."""
        self.counts = Counter[str]()
        """What `entries` passed over or treated specially, by its singular noun."""
        self.scheme: TagScheme | None = None
        """For a file of tags, once `entries` has given its first record."""

    @abstractmethod
    def entries(self) -> Iterator[Entry[Raw]]:
        """Finds each record. Raises `UnreadableFile` where the file as a whole makes no sense."""

    @abstractmethod
    def parse(self, entry: Entry[Raw], findings: Findings) -> Parsed | None:
        """None only after adding an error to `findings`."""

    @abstractmethod
    def describe(self) -> str:
        """What was detected, once the file has been read."""

    def find_content_error(self, content: RecordContent) -> str | None:
        """What is wrong with a record that takes long to find, and so is sought only by the job that keeps it."""
        return None

    def place(self, entry: Entry[Raw]) -> str:
        return format_location(self.name, entry.line, entry.item)

    def get_raw_record(self, entry: Entry[Raw]) -> Any:
        """For the file of rejected records."""
        return entry.raw


class DatasetSettings(Settings):
    fetches_whole_repository: ClassVar[bool] = False
    """Whether a hub dataset is wanted as its files, and not as a table."""
    local_only_error: ClassVar[str | None] = None
    """For a format whose sources must be paths: the error, with its fix."""
    _split: str | None = None

    format: str
    """The raw files' format."""
    splits: dict[SplitName, Sources]
    """Each a file, folder, `{url, sha256}`, `{hub, split}` or list of those. `train` is trained on, others scored."""
    divide: SplitRatios | None = None
    """Generates splits from `train`, or from the only split: `8,1,1`, or `{train: 9, validation: 1}`."""
    group_by: str | None = None
    """`document`, or a field such as `meta.patient`. A group stays whole in `divide`, leak checks and the bootstrap."""
    labels: Annotated[list[str] | None, BeforeValidator(read_label_types)] = None
    """Every label that may occur, or a file with one a line. By default, those of the train split."""
    on_error: Literal["fail", "skip"] = "fail"
    """With `skip`, a bad record is counted and goes to its split's `rejects.jsonl`."""
    max_rejected: PositiveFloat = 0.01
    """The ceiling for `skip`: a share of the records, or from 1 up, their number."""
    duplicates: DuplicatePolicy = "warn"
    """For a record that its split has twice. `drop` trains on the first alone."""
    leaks: DuplicatePolicy = "drop"
    """For a text or group that two splits have. `drop` leaves it out of training. `warn` trains on it."""
    sensitive: bool = False
    """Keeps its text out of logs and reports, makes the files that hold it private, and unstages it."""
    parts: PositiveInt = 1
    """How many jobs share each split. Shards and keys do not depend on it."""
    shard_samples: PositiveInt = 10_000
    """Records in a shard."""
    shard_mb: PositiveFloat = 384
    """A shard also ends when it holds this much media. An episode stays whole in any case."""

    extra: dict[str, Any] = Field(default_factory=dict)
    """A plugin format's own settings."""

    @field_validator("splits")
    @classmethod
    def _check_has_split(cls, splits: dict[str, Any]) -> dict[str, Any]:
        if not splits:
            raise ValueError("name at least one split, such as `train: data/train.tsv`")
        return splits

    @model_validator(mode="after")
    def _check_local_sources(self) -> Self:
        for split, sources in self.splits.items():
            if self.local_only_error and not all(isinstance(source, str) for source in sources):
                raise_validation_errors({("splits", split): self.local_only_error})
        return self

    @model_validator(mode="after")
    def _check_divide(self) -> Self:
        if self.divide and len(self.splits) > 1:
            if TRAIN_SPLIT not in self.splits:
                raise_validation_errors({("divide",): "needs one split to divide. Call it `train`."})
            if given := sorted(self.divide.keys() & self.splits.keys() - {TRAIN_SPLIT}):
                raise_validation_errors(
                    {("divide",): f"would make `{given[0]}`, which `splits` gives already. Leave it out of one."}
                )
        return self

    @property
    def sources(self) -> dict[str, list[Source]]:
        """Of every split, generated ones too."""
        if not self.divide:
            return self.splits
        whole = TRAIN_SPLIT if TRAIN_SPLIT in self.splits else next(iter(self.splits))
        others = {name: sources for name, sources in self.splits.items() if name != whole}
        return dict.fromkeys(self.divide, self.splits[whole]) | others

    @property
    def checks(self) -> ValidationRules:
        return ValidationRules(
            labels_declared=self.labels is not None,
            max_rejected=self.max_rejected,
            duplicates=self.duplicates,
            leaks=self.leaks,
            sensitive=self.sensitive,
        )

    def for_split(self, split: str) -> Self:
        """For reading that split's sources, some of which have splits of their own to choose from."""
        settings = self.model_copy()
        is_divided = self.divide and split in self.divide
        settings._split = (
            (TRAIN_SPLIT if TRAIN_SPLIT in self.splits else next(iter(self.splits))) if is_divided else split
        )
        return settings

    def get_source_split(self, source: str) -> str | None:
        """Which of a source's own splits is meant. Outside a config, all are."""
        given = self.splits.get(self._split or "", ())
        return next((hub.split for hub in given if isinstance(hub, HubSplit) and hub.public_url == source), self._split)

    def for_conversion(self) -> Self:
        """Without what decides no shard, so that a change to another split, or to a check, converts nothing."""
        checks = ("max_rejected", "duplicates", "leaks", "sensitive")
        unread = {key: DatasetSettings.model_fields[key].default for key in checks}
        own = {name: [s for s in each if isinstance(s, HubSplit)] for name, each in self.splits.items()}
        return self.model_copy(update={"splits": {n: s for n, s in own.items() if s and n == self._split}, **unread})

    def expand_pattern(self, source: str) -> list[str]:
        """For a format whose sources may be patterns."""
        return [source]

    def resolve_path(self, source: str) -> Path:
        return Path(source).expanduser()

    def list_files(self, source: Path) -> list[Path]:
        """Every file that reading a file or folder depends on."""
        return list_visible_files(source) if source.is_dir() else [source]

    def list_sidecar_files(self, path: Path) -> Iterable[Path]:
        """Files that are read along with one of `files_of`, and are too many to list. They count in its digest."""
        return ()

    def check_across_files(self, files: Sequence[Path], findings: Findings) -> None:
        """Adds what shows only among all of a split's files."""

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        """None for a file that is read along with another."""
        raise NotImplementedError


def list_paired_files(paths: Sequence[Path], suffixes: tuple[str, str], hint: str) -> list[Path]:
    """Each with its partner, which has the other suffix."""
    if odd := next((path for path in paths if path.suffix not in suffixes and path.suffix.lower() in suffixes), None):
        raise ShardlineError(f"{odd} has a suffix in capitals. Rename it to {odd.stem}{odd.suffix.lower()}.")
    pairs = sorted({path.with_suffix(suffix) for path in paths for suffix in suffixes})
    if lone := next((path for path in pairs if not path.is_file()), None):
        raise ShardlineError(f"{lone} is missing. {hint}")
    return pairs


class TextFileSettings(DatasetSettings):
    encoding: str = "utf-8"
    """Of text files that have no byte-order mark."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not a text encoding. Try utf-8, cp1252 or gb18030") from None
        return encoding


FORMATS = Registry[DatasetSettings]("workflow_lib.formats", key="format")
AnyDataset = Annotated[SerializeAsAny[DatasetSettings], BeforeValidator(FORMATS.parse)]
