"""What every format shares: a dataset's settings, and the reader's interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    SerializationInfo,
    SerializeAsAny,
    StringConstraints,
    field_serializer,
    field_validator,
)

from workflow_lib.core.findings import Findings
from workflow_lib.core.records import TaggedText
from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import Settings

SPLIT_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]*"
"""No dot, so that `<dataset>.<split>` reads one way."""

Raw = TypeVar("Raw")


@dataclass(frozen=True, slots=True)
class Entry(Generic[Raw]):
    line: int
    raw: Raw


class Reader(ABC, Generic[Raw]):
    """Reads one file in two steps, so that a job can pass over other jobs' records cheaply."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        """What messages call the file."""

    @abstractmethod
    def entries(self) -> Iterator[Entry[Raw]]:
        """Finds each record. Raises `UnreadableFile` where the file as a whole makes no sense."""

    @abstractmethod
    def parse(self, entry: Entry[Raw], findings: Findings) -> TaggedText | None:
        """None only after adding an error to `findings`."""

    @abstractmethod
    def describe(self) -> str:
        """What was detected, once the file has been read."""


class UnreadableFile(Exception):
    def __init__(self, place: str, message: str) -> None:
        super().__init__(f"{place}: {message}")
        self.place = place
        self.message = message


class Download(Settings):
    url: Annotated[str, StringConstraints(pattern=r"^https?://")]
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]

    @property
    def public_url(self) -> str:
        """Without the user, password and query, where tokens travel."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @field_serializer("url")
    def _hide_credentials(self, url: str, info: SerializationInfo) -> str:
        return self.public_url if info.context and info.context.get("public") else url


def _source(value: Any) -> Any:
    """Validated by its shape, so that a mistake gives one error and not one for each alternative."""
    if isinstance(value, dict):
        return Download.model_validate(value)
    if isinstance(value, Download):
        return value
    if not isinstance(value, str) or not value or "://" in value:
        raise ValueError("give a file, a folder, or {url: ..., sha256: ...}")
    return value


Source = Annotated[str | Download, BeforeValidator(_source)]
Sources = Annotated[
    list[Source],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1),
]


class DatasetSettings(Settings):
    format: str
    """The raw files' format."""
    splits: dict[Annotated[str, StringConstraints(pattern=f"^{SPLIT_PATTERN}$")], Sources]
    """Each a file, a folder, `{url, sha256}` or a list of those. `train` is trained on; the others are scored."""
    labels: list[str] | None = None
    """Every label that may occur. By default, those of the train split."""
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

    def reader(self, path: Path, name: str) -> Reader[Any]:
        raise NotImplementedError


FORMATS = Registry[DatasetSettings]("workflow_lib.formats", key="format")
AnyDataset = Annotated[SerializeAsAny[DatasetSettings], BeforeValidator(FORMATS.parse)]
