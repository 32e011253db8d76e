"""What a record can hold. Entities and conversations have modules of their own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from workflow_lib.core.digests import canonical_json

CONTENT_TYPES: dict[str, type["RecordContent"]] = {}


@dataclass(frozen=True)
class RecordContent(ABC):
    kind: ClassVar[str]
    """Its name in the shards."""
    display_name: ClassVar[str]
    """What messages say that a dataset holds."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            CONTENT_TYPES[cls.kind] = cls

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        names: tuple[str, ...] = cls.__match_args__
        return cls(*[fields[name] for name in names])

    @property
    @abstractmethod
    def input_key(self) -> str:
        """What a model is given of it. Records that agree on this go to the same generated split."""

    @property
    def num_chars(self) -> int:
        """How much text a tokenizer will be given."""
        return len(self.input_key)

    @property
    def dedup_keys(self) -> tuple[str, str]:
        """Records that agree on the first leak between splits; those that agree on the second are duplicates."""
        return self.input_key, canonical_json(self.to_json())

    @property
    def split_group(self) -> str | None:
        """What it is a part of, where that must stay in one split."""
        return None

    @property
    def shape_description(self) -> str | None:
        """Sizes that all records of a dataset must share, in words."""
        return None

    @property
    def labels(self) -> list[str]:
        return []

    def count_items(self) -> dict[str, int]:
        return {}

    def find_problems(self) -> Iterator[str]:
        if not self.input_key:
            yield "has no text"


@dataclass(frozen=True)
class PlainText(RecordContent):
    kind = "text"
    display_name = "plain text"

    text: str

    @property
    def input_key(self) -> str:
        return self.text


@dataclass(frozen=True)
class LabelledText(RecordContent):
    kind = "labelled_text"
    display_name = "labelled texts"

    text: str
    text_pair: str | None
    label: str

    @property
    def input_key(self) -> str:
        return self.text if self.text_pair is None else f"{self.text}\n\n{self.text_pair}"

    @property
    def labels(self) -> list[str]:
        return [self.label]


@dataclass(frozen=True)
class Example(RecordContent):
    """Fields that a run's prompt template draws on, and the text that should come out."""

    kind = "example"
    display_name = "inputs with targets"

    inputs: dict[str, str | list[str]]
    targets: list[str]
    """The first is trained on. Any of them counts as right."""

    @property
    def input_key(self) -> str:
        return canonical_json(self.inputs)

    @property
    def num_chars(self) -> int:
        return len(self.input_key) + sum(map(len, self.targets))


@dataclass(frozen=True)
class TokenizedDocument(RecordContent):
    """A document of a tokenized corpus. The tokens stay in the raw file."""

    kind = "tokens"
    display_name = "token ids"

    start: int
    length: int
    dtype: str
    digest: str

    @property
    def input_key(self) -> str:
        return self.digest

    @property
    def dedup_keys(self) -> tuple[str, str]:
        return self.digest, self.digest

    def count_items(self) -> dict[str, int]:
        return {"token_ids": self.length}
