"""Defines the base class that tokenizes a task's records into samples. This module does not import torch.

A record is one item of a dataset, and a sample is one tokenized model input. A long record may give several samples,
which are called its windows.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from workflow_lib.core.arrays import Array, find_arrays_with
from workflow_lib.core.content import RecordContent
from workflow_lib.core.records import Record, format_location
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.tokenizer import PlainTextTokenizer, TokenizedText, decode
from workflow_lib.shards.cache import INPUT_IDS, MAX_STORED_LOCATIONS, ORIGIN_FIELD, Sample, SampleFields, SampleOrigin
from workflow_lib.shards.indexed import choose_token_dtype


@dataclass(frozen=True)
class EncoderSetup:
    """The tokenizer, the length limit and the facts about a split that a `SampleEncoder` is built from."""

    tokenizer: Tokenizer
    tokenizer_metadata: TokenizerMetadata
    cutoff_len: int
    """The maximum number of tokens in a sample."""
    labels: list[str] = field(default_factory=list)
    """The class or entity labels of the records to encode. See `SampleEncoder.index_labels`."""
    for_training: bool = False
    """Whether the split is the training split."""
    files: Sequence[str] = ()
    """The names of the split's raw files, by `Record.file_index`. Empty for text given to `shardline predict`."""
    sensitive: bool = False
    """Whether the dataset is sensitive, so that no error message may quote a record."""
    first_content: RecordContent | None = None
    """The content of the first record to encode, whose type all the others share. None outside a dataset."""


class SamplePreview(NamedTuple):
    """A sample decoded into text, for a person to read."""

    segments: list[tuple[str, bool]]
    """The model's input as consecutive pieces of text, each with whether its tokens are in the loss."""
    trained_text: str
    """The target that the model learns to produce, such as the reply or the label."""


class SampleEncoder(ABC):
    """Turns records into tokenized samples for one task, and counts what had to be truncated or dropped."""

    def __init__(self, setup: EncoderSetup) -> None:
        self.setup, self.metadata = setup, setup.tokenizer_metadata
        self.plain_tokenizer = PlainTextTokenizer(setup.tokenizer)
        """Tokenizes text without adding special tokens, and without finding any in the text."""
        self.prefix_ids, self.suffix_ids = self.plain_tokenizer.prefix_ids, self.plain_tokenizer.suffix_ids
        """The special tokens that go before and after a text, such as [CLS] and [SEP]."""
        self.end_id = self.metadata.pad_id if self.metadata.eos_id is None else self.metadata.eos_id
        """The token that ends a text: EOS, or the padding token if the tokenizer has no EOS."""
        self.label_fields: dict[str, int] = {}
        """The stride of each field that was passed to `index_labels`."""
        self.dtypes = {INPUT_IDS: choose_token_dtype(self.metadata.vocabulary)}
        """The dtype in which the token cache stores each field of a sample. Subclasses add their fields."""
        self.issue_counts = Counter[str]()
        """How often each issue was passed to `report_issue`."""
        self.issue_locations: dict[str, list[tuple[int, int]]] = {}
        """The file index and line of the first few records that had each issue."""

    @property
    def max_text_tokens(self) -> int:
        """The number of tokens that fit in a sample between the prefix and the suffix."""
        return self.setup.cutoff_len - len(self.prefix_ids) - len(self.suffix_ids)

    def index_labels(self, field: str, stride: int = 1) -> dict[str, int]:
        """Returns the id of each label, for storing in every `stride`-th value of a sample's `field`, from the first.

        Each parallel job knows only its own records' labels, so the ids in that field may be renumbered afterwards.
        """
        self.label_fields[field] = stride
        return {label: index for index, label in enumerate(self.setup.labels)}

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        """Yields a list of samples for each record. A record that gives no sample must be passed to `report_issue`.

        Every sample has the fields `input_ids` and `targets`, which is the number of its terms in the loss.
        """

    @abstractmethod
    def preview(self, sample: Sample) -> SamplePreview:
        """Decodes a sample back into text, for `shardline peek`."""

    def build_samples(self, records: Sequence[Record]) -> list[SampleFields]:
        """Returns the samples of all the records in one list, each with the record and window that it came from."""
        return [
            {**fields, ORIGIN_FIELD: SampleOrigin(record.index, window, record.file_index, record.line)}
            for record, windows in zip(records, self.encode(records), strict=True)
            for window, fields in enumerate(windows)
        ]

    def report_issue(self, issue: str, record: Record) -> None:
        """Counts one record under `issue`, a phrase that says what was split, truncated, replaced or dropped."""
        self.issue_counts[issue] += 1
        if len(locations := self.issue_locations.setdefault(issue, [])) < MAX_STORED_LOCATIONS:
            locations.append((record.file_index, record.line))

    def location(self, record: Record) -> str:
        """Returns the record's file and line for an error message, or its number if it came from no file."""
        if not self.setup.files:
            return f"Text {record.index + 1}"
        return format_location(self.setup.files[record.file_index], record.line, record.item)

    def tokenize(self, texts: Sequence[str], records: Sequence[Record], noun: str = "texts") -> list[TokenizedText]:
        """Tokenizes one text per record, with offsets. Texts with unknown tokens are reported, as `noun`."""
        tokenized = self.plain_tokenizer(texts)
        self._report_unknown_tokens([np.array(tokens.ids, dtype=np.int32) for tokens in tokenized], records, noun)
        return tokenized

    def tokenize_to_ids(self, texts: Sequence[str], records: Sequence[Record], noun: str = "texts") -> list[Array]:
        """Does the same as `tokenize`, but returns only the token ids, which is faster."""
        ids_by_text = self.plain_tokenizer.encode_ids(texts)
        self._report_unknown_tokens(ids_by_text, records, noun)
        return ids_by_text

    def _report_unknown_tokens(self, ids_by_text: list[Array], records: Sequence[Record], noun: str) -> None:
        if "unk_token" in self.metadata.named_tokens:
            for index in find_arrays_with(ids_by_text, [self.metadata.unknown_id]):
                self.report_issue(f"{noun} with characters that the tokenizer does not know", records[index])

    def add_special_tokens(self, ids: Iterable[int]) -> list[int]:
        """Returns the ids between the tokenizer's prefix and suffix."""
        return [*self.prefix_ids, *ids, *self.suffix_ids]

    def decode(self, ids: Sequence[int] | Array) -> str:
        """Returns the text of the token ids, special tokens included."""
        return decode(self.setup.tokenizer, list(ids))

    def decode_segments(self, ids: Array, is_trained: Array) -> list[tuple[str, bool]]:
        """Decodes the ids into `(text, is_trained)` pairs, one for each run of equal `is_trained` values.

        Each run is decoded together with the token before it, because the space between them depends on that token.
        """
        segments, start = [], 0
        for trained, run in groupby(is_trained.tolist()):
            end, lead = start + len(list(run)), max(start - 1, 0)
            text, before = self.decode(ids[lead:end]), self.decode(ids[lead:start])
            segments.append((text[len(before) :] if text.startswith(before) else self.decode(ids[start:end]), trained))
            start = end
        return segments
