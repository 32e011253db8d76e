"""Defines the base class of a record's content, and the content types for plain, labelled and tokenized text.

A record is one entry of a dataset, and shards are the tar files that records are converted into. The other content
types are in tagged_text.py, conversation.py and media.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from workflow_lib.core.digests import canonical_json

CONTENT_TYPES: dict[str, type["RecordContent"]] = {}
"""Maps each `kind` to its content class. A subclass that sets `kind` adds itself."""


@dataclass(frozen=True)
class RecordContent(ABC):
    """Defines the base class for the data in one record, in a form that depends on no model or tokenizer."""

    kind: ClassVar[str]
    """The name under which the shards store this content type."""
    display_name: ClassVar[str]
    """The words for this content type in messages, as in "the dataset holds plain text"."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            CONTENT_TYPES[cls.kind] = cls

    def to_json(self) -> dict[str, Any]:
        """Returns the fields as the shards store them."""
        return dict(vars(self))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Rebuilds the content from what `to_json` returned. Other keys in `fields` are ignored."""
        names: tuple[str, ...] = cls.__match_args__
        return cls(*[fields[name] for name in names])

    @property
    @abstractmethod
    def input_key(self) -> str:
        """Returns a string that identifies the model's input. For text, it is what language modelling tokenizes.

        A dataset's `divide` setting, which makes splits from one source, puts ungrouped records with equal keys in one.
        """

    @property
    def num_chars(self) -> int:
        """Returns the record's length in characters, which is checked against the limit on a record's size."""
        return len(self.input_key)

    @property
    def dedup_keys(self) -> tuple[str, str]:
        """Returns a key for leaks and a key for duplicates: by default, the input and the whole record with its labels.

        Records in different splits with an equal first key are a leak. Records with an equal second key are duplicates.
        """
        return self.input_key, canonical_json(self.to_json())

    @property
    def comparable_texts(self) -> tuple[str, str] | None:
        """Returns the words of the input and of the whole record, in which near copies are sought. None for media."""
        return None

    @property
    def split_group(self) -> str | None:
        """Returns the id of a larger unit, such as an episode, whose records must all stay in one split.

        It takes the place of the dataset's `group_by`. It is None if the content belongs to no such unit.
        """
        return None

    @property
    def shape_description(self) -> str | None:
        """Describes in words the sizes that all records of a dataset must share, if there are any."""
        return None

    @property
    def labels(self) -> list[str]:
        """Returns the class or entity labels in the record, with repeats."""
        return []

    def count_items(self) -> dict[str, int]:
        """Returns counts, such as of tokens or messages, that validation sums over a dataset."""
        return {}

    def find_problems(self) -> Iterator[str]:
        """Yields each reason why the record is invalid, as a phrase such as "has no text"."""
        if not self.input_key:
            yield "has no text"


@dataclass(frozen=True)
class PlainText(RecordContent):
    """Holds a text that has no labels."""

    kind = "text"
    display_name = "plain text"

    text: str

    @property
    def input_key(self) -> str:
        """Returns the text itself."""
        return self.text

    @property
    def dedup_keys(self) -> tuple[str, str]:
        """Returns the text, as both the input and the whole record."""
        return self.text, self.text

    @property
    def comparable_texts(self) -> tuple[str, str]:
        """Returns the text, as both the input and the whole record."""
        return self.text, self.text


@dataclass(frozen=True)
class LabelledText(RecordContent):
    """Holds a text, or a pair of texts, with one class label."""

    kind = "labelled_text"
    display_name = "labelled texts"

    text: str
    text_pair: str | None
    """The second text of a pair, such as the hypothesis for a premise, or None for a single text."""
    label: str
    """The name of the class, and not its index in a model's outputs."""

    @property
    def input_key(self) -> str:
        """Returns the text, or the two texts of a pair with a blank line between them."""
        return self.text if self.text_pair is None else f"{self.text}\n\n{self.text_pair}"

    @property
    def comparable_texts(self) -> tuple[str, str]:
        """Returns the text or texts without the label, as both the input and the whole record."""
        return self.input_key, self.input_key

    @property
    def labels(self) -> list[str]:
        """Returns the record's one class label, in a list."""
        return [self.label]


@dataclass(frozen=True)
class Example(RecordContent):
    """Holds the fields that fill a run's prompt template, and the texts that the model should answer with."""

    kind = "example"
    display_name = "inputs with targets"

    inputs: dict[str, str | list[str]]
    """The record's text fields by lower-case name, for a template to use. A list may hold choices of answer."""
    targets: list[str]
    """The first target is trained on. In scoring, any of the targets counts as right."""

    @property
    def input_key(self) -> str:
        """Returns the input fields as canonical JSON."""
        return canonical_json(self.inputs)

    @property
    def comparable_texts(self) -> tuple[str, str]:
        """Returns the values of the input fields, and those followed by the targets."""
        values = (value for _, value in sorted(self.inputs.items()))
        inputs = "\n".join(value if isinstance(value, str) else "\n".join(value) for value in values)
        return inputs, "\n".join([inputs, *self.targets])

    @property
    def num_chars(self) -> int:
        """Returns the length of the inputs as JSON, plus the lengths of all targets."""
        return len(self.input_key) + sum(map(len, self.targets))


@dataclass(frozen=True)
class TokenizedDocument(RecordContent):
    """Points to one document of a corpus that is already tokenized. The token ids stay in the raw file."""

    kind = "tokens"
    display_name = "token ids"

    start: int
    """The position of the document's first token in the raw file, counted in tokens."""
    length: int
    """The number of tokens."""
    dtype: str
    """The NumPy dtype in which the raw file stores the ids."""
    digest: str
    """A hash of the token ids, which stands for the text when duplicates and leaks are looked for."""

    @property
    def input_key(self) -> str:
        """Returns the digest of the document's token ids."""
        return self.digest

    @property
    def dedup_keys(self) -> tuple[str, str]:
        """Returns the digest as both the key for leaks and the key for duplicates."""
        return self.digest, self.digest

    def count_items(self) -> dict[str, int]:
        """Returns the document's number of tokens, as `token_ids`."""
        return {"token_ids": self.length}
