"""What every format shares: a dataset's settings, and the reader's interface."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, SerializeAsAny, field_validator, model_validator

from workflow_lib.core.content import Content
from workflow_lib.core.files import visible_files
from workflow_lib.core.findings import Findings
from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import Settings, refuse
from workflow_lib.formats.division import Division
from workflow_lib.formats.labels import read_label_types
from workflow_lib.formats.sources import Source, Sources, SplitName
from workflow_lib.shards.census import Policy
from workflow_lib.shards.validation import Checks
from workflow_lib.tagging.schemes import Scheme

TRAIN = "train"
DOCUMENT = "document"
EMPTY = "empty record"
"""One with no text and no entities. It is counted and left out, which loses nothing."""

Raw = TypeVar("Raw")


@dataclass(frozen=True, slots=True)
class Entry(Generic[Raw]):
    line: int
    raw: Raw


class Parsed(NamedTuple):
    content: Content
    facts: Mapping[str, Any]
    """What `group_by` may name: `document` where that is known, and the record's other fields."""


class Reader(ABC, Generic[Raw]):
    """Reads one file in two steps, so that a job can pass over other jobs' records cheaply."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        """What messages call the file."""
        self.counts = Counter[str]()
        """What `entries` passed over or treated specially, by its singular noun."""
        self.scheme: Scheme | None = None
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

    def as_found(self, entry: Entry[Raw]) -> Any:
        """For the file of rejected records."""
        return entry.raw


class DatasetSettings(Settings):
    format: str
    """The raw files' format."""
    splits: dict[SplitName, Sources]
    """Each a file, folder, `{url, sha256}`, `{hub, split}` or list of those. `train` is trained on, others scored."""
    divide: Division | None = None
    """Generates splits from `train`, or from the only split: `8,1,1`, or `{train: 9, validation: 1}`."""
    group_by: str | None = None
    """`document`, or a field such as `meta.patient`. A group stays whole in `divide`, leak checks and the bootstrap."""
    labels: Annotated[list[str] | None, BeforeValidator(read_label_types)] = None
    """Every label that may occur, or a file with one a line. By default, those of the train split."""
    on_error: Literal["fail", "skip"] = "fail"
    """With `skip`, a bad record is counted and goes to its split's `rejects.jsonl`."""
    max_rejected: PositiveFloat = 0.01
    """The ceiling for `skip`: a share of the records, or from 1 up, their number."""
    duplicates: Policy = "warn"
    """For a record that its split has twice. `drop` trains on the first alone."""
    leaks: Policy = "warn"
    """For a text or group that two splits have. `drop` leaves it out of training."""
    parts: PositiveInt = 1
    """How many jobs share each split. Shards and keys do not depend on it."""
    shard_samples: PositiveInt = 10_000
    """Records in a shard."""

    @field_validator("splits")
    @classmethod
    def _needs_a_split(cls, splits: dict[str, Any]) -> dict[str, Any]:
        if not splits:
            raise ValueError("name at least one split, such as `train: data/train.tsv`")
        return splits

    @model_validator(mode="after")
    def _can_be_divided(self) -> Self:
        if self.divide and len(self.splits) > 1:
            if TRAIN not in self.splits:
                refuse({("divide",): "needs one split to divide. Call it `train`."})
            if given := sorted(self.divide.keys() & self.splits.keys() - {TRAIN}):
                refuse({("divide",): f"would make `{given[0]}`, which `splits` gives already. Leave it out of one."})
        return self

    @property
    def sources(self) -> dict[str, list[Source]]:
        """Of every split, generated ones too."""
        if not self.divide:
            return self.splits
        whole = TRAIN if TRAIN in self.splits else next(iter(self.splits))
        others = {name: sources for name, sources in self.splits.items() if name != whole}
        return dict.fromkeys(self.divide, self.splits[whole]) | others

    @property
    def checks(self) -> Checks:
        return Checks(
            labels_declared=self.labels is not None,
            max_rejected=self.max_rejected,
            duplicates=self.duplicates,
            leaks=self.leaks,
        )

    def for_conversion(self) -> Self:
        """Without what decides no shard, so that a change to another split, or to a check, converts nothing."""
        unread = {key: DatasetSettings.model_fields[key].default for key in ("max_rejected", "duplicates", "leaks")}
        return self.model_copy(update={"splits": {}, **unread})

    def locate(self, source: str) -> Path:
        return Path(source).expanduser()

    def files_of(self, source: Path) -> list[Path]:
        """Every file that reading a file or folder depends on."""
        return visible_files(source) if source.is_dir() else [source]

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        """None for a file that is read along with another."""
        raise NotImplementedError


class TextFileSettings(DatasetSettings):
    encoding: str = "utf-8"
    """Of text files that have no byte-order mark."""

    @field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not a text encoding. Try utf-8, cp1252 or gb18030") from None
        return encoding


FORMATS = Registry[DatasetSettings]("workflow_lib.formats", key="format")
AnyDataset = Annotated[SerializeAsAny[DatasetSettings], BeforeValidator(FORMATS.parse)]
