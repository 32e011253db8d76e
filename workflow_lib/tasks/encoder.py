"""The part of a task that turns records into samples. It needs no torch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import RecordContent
from workflow_lib.core.records import Record, format_location
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.tokenizer import PlainTextTokenizer, TokenizedText, decode
from workflow_lib.shards.cache import INPUT_IDS, MAX_STORED_LOCATIONS, ORIGIN_FIELD, Sample, SampleFields, SampleOrigin
from workflow_lib.shards.indexed import choose_token_dtype


@dataclass(frozen=True)
class EncoderSetup:
    tokenizer: Tokenizer
    tokenizer_metadata: TokenizerMetadata
    cutoff_len: int
    labels: list[str] = field(default_factory=list)
    for_training: bool = False
    files: Sequence[str] = ()
    """The split's raw files, which a record's `file` counts in."""
    sensitive: bool = False
    """Then no error may quote a record."""
    first_content: RecordContent | None = None
    """The split's first record."""


class SamplePreview(NamedTuple):
    """A sample, for a person to read."""

    segments: list[tuple[str, bool]]
    """What the model is fed, and whether the loss is taken on each piece."""
    trained_text: str


class SampleEncoder(ABC):
    def __init__(self, setup: EncoderSetup) -> None:
        self.setup = setup
        self.plain_tokenizer = PlainTextTokenizer(setup.tokenizer)
        self.dtypes = {INPUT_IDS: choose_token_dtype(setup.tokenizer_metadata.vocabulary)}
        self.issue_counts = Counter[str]()
        self.issue_locations: dict[str, list[tuple[int, int]]] = {}

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        """The samples of each record. Each has `input_ids` and `targets`. A record with none must be noted."""

    @abstractmethod
    def preview(self, sample: Sample) -> SamplePreview: ...

    def build_samples(self, records: Sequence[Record]) -> list[SampleFields]:
        return [
            {**fields, ORIGIN_FIELD: SampleOrigin(record.index, window, record.file_index, record.line)}
            for record, windows in zip(records, self.encode(records), strict=True)
            for window, fields in enumerate(windows)
        ]

    def report_issue(self, issue: str, record: Record) -> None:
        """Counts something that had to be split, cut, replaced or left out."""
        self.issue_counts[issue] += 1
        if len(places := self.issue_locations.setdefault(issue, [])) < MAX_STORED_LOCATIONS:
            places.append((record.file_index, record.line))

    def source_location(self, record: Record) -> str:
        files = self.setup.files
        return (
            format_location(files[record.file_index], record.line, record.item) if files else f"Text {record.index + 1}"
        )

    def tokenize(self, texts: Sequence[str], records: Sequence[Record], noun: str = "texts") -> list[TokenizedText]:
        found = self.plain_tokenizer(texts)
        self._report_unknown_tokens([tokens.ids for tokens in found], records, noun)
        return found

    def tokenize_to_ids(self, texts: Sequence[str], records: Sequence[Record], noun: str = "texts") -> list[list[int]]:
        self._report_unknown_tokens(found := self.plain_tokenizer.encode_ids(texts), records, noun)
        return found

    def _report_unknown_tokens(self, found: list[list[int]], records: Sequence[Record], noun: str) -> None:
        receipt = self.setup.tokenizer_metadata
        for ids, record in zip(found, records, strict=True) if "unk_token" in receipt.named_tokens else ():
            if receipt.unknown_id in ids:
                self.report_issue(f"{noun} with characters that the tokenizer does not know", record)

    def decode(self, ids: Sequence[int] | Array) -> str:
        return decode(self.setup.tokenizer, list(ids))

    def decode_segments(self, ids: Array, is_trained: Array) -> list[tuple[str, bool]]:
        """Each run is decoded after the token before it, on which the space between them depends."""
        pieces, start = [], 0
        for trained, run in groupby(is_trained.tolist()):
            end, lead = start + len(list(run)), max(start - 1, 0)
            text, before = self.decode(ids[lead:end]), self.decode(ids[lead:start])
            pieces.append((text[len(before) :] if text.startswith(before) else self.decode(ids[start:end]), trained))
            start = end
        return pieces
