"""The part of a task that turns records into samples. It needs no torch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import Content
from workflow_lib.core.records import Record, source_place
from workflow_lib.models.settings import TokenizerReceipt
from workflow_lib.models.tokenizer import PlainTokenizer, Tokens, decode
from workflow_lib.shards.cache import INPUT_IDS, NOTED_PLACES, ORIGIN, Fields, Origin, Sample
from workflow_lib.shards.indexed import token_dtype


@dataclass(frozen=True)
class EncoderSetup:
    tokenizer: Tokenizer
    receipt: TokenizerReceipt
    cutoff_len: int
    labels: list[str] = field(default_factory=list)
    for_training: bool = False
    files: Sequence[str] = ()
    """The split's raw files, which a record's `file` counts in."""
    sensitive: bool = False
    """Then no error may quote a record."""
    example: Content | None = None
    """The split's first record."""


class Shown(NamedTuple):
    """A sample, for a person to read."""

    pieces: list[tuple[str, bool]]
    """What the model is fed, and whether the loss is taken on each piece."""
    trained_text: str


class Encoder(ABC):
    def __init__(self, setup: EncoderSetup) -> None:
        self.setup = setup
        self.plain = PlainTokenizer(setup.tokenizer)
        self.dtypes = {INPUT_IDS: token_dtype(setup.receipt.vocabulary)}
        self.counts = Counter[str]()
        self.noted: dict[str, list[tuple[int, int]]] = {}

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> Iterator[list[Fields]]:
        """The samples of each record. Each has `input_ids` and `targets`. A record with none must be noted."""

    @abstractmethod
    def show(self, sample: Sample) -> Shown: ...

    def samples(self, records: Sequence[Record]) -> list[Fields]:
        return [
            {**fields, ORIGIN: Origin(record.number, window, record.file, record.line)}
            for record, windows in zip(records, self.encode(records), strict=True)
            for window, fields in enumerate(windows)
        ]

    def note(self, what: str, record: Record) -> None:
        """Counts something that had to be split, cut, replaced or left out."""
        self.counts[what] += 1
        if len(places := self.noted.setdefault(what, [])) < NOTED_PLACES:
            places.append((record.file, record.line))

    def place(self, record: Record) -> str:
        files = self.setup.files
        return source_place(files[record.file], record.line, record.item) if files else f"Text {record.number + 1}"

    def tokenize(self, texts: Sequence[str], records: Sequence[Record], noun: str = "texts") -> list[Tokens]:
        found = self.plain(texts)
        self._note_unknown([tokens.ids for tokens in found], records, noun)
        return found

    def token_ids(self, texts: Sequence[str], records: Sequence[Record], noun: str = "texts") -> list[list[int]]:
        self._note_unknown(found := self.plain.ids(texts), records, noun)
        return found

    def _note_unknown(self, found: list[list[int]], records: Sequence[Record], noun: str) -> None:
        receipt = self.setup.receipt
        for ids, record in zip(found, records, strict=True) if "unk_token" in receipt.named_tokens else ():
            if receipt.unknown_id in ids:
                self.note(f"{noun} with characters that the tokenizer does not know", record)

    def decode(self, ids: Sequence[int] | Array) -> str:
        return decode(self.setup.tokenizer, list(ids))

    def pieces(self, ids: Array, is_trained: Array) -> list[tuple[str, bool]]:
        """Each run is decoded after the token before it, on which the space between them depends."""
        pieces, start = [], 0
        for trained, run in groupby(is_trained.tolist()):
            end, lead = start + len(list(run)), max(start - 1, 0)
            text, before = self.decode(ids[lead:end]), self.decode(ids[lead:start])
            pieces.append((text[len(before) :] if text.startswith(before) else self.decode(ids[start:end]), trained))
            start = end
        return pieces
