"""Defines the token cache: a split's records as tokenized samples, which training reads in place of the shards.

The cache has a chunk, a set of files, for each shard. A chunk has one ragged array for each field, such as `input_ids`,
with a row for each sample. A piece is a file, a span of a file's lines, or several small files.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from pydantic import Field

from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.records import format_location, format_record_key
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.shards.manifest import Offsets, RawFile, ShardInfo

INPUT_IDS = "input_ids"
"""The field with a sample's token ids."""
LETTER_CASE_IDS = "letter_case_ids"
"""The field with how each token's word is capitalised. Only a cache for NER with `task.letter_case` has it."""
TOKEN_TYPE_IDS = "token_type_ids"
"""The field with each token's type id, which the tokenizer uses to tell the texts of a pair apart.

A preference sample holds two whole conversations: 1 marks the chosen one's tokens, and 2 the rejected one's.
"""
NUM_TARGETS_FIELD = "targets"
"""The field with one number: how many terms the sample adds to the loss."""
ORIGIN_FIELD = "origin"
"""The field with a `SampleOrigin` for each record that the sample has text from."""
CORPUS_SPANS_FIELD = "places"
"""The field with the start and end, in tokens, of each piece of the sample within a pre-tokenized `.bin` corpus.

Only a cache whose tokens are read straight from that corpus has it.
"""
MEDIA_FIELD = "media"
"""The field with the offset and size, in the chunk's tar, of each of the sample's media items."""
ITEM_NAME_FIELD = "item"
"""The field with the record's name within its raw folder or tar, such as an image's path, in UTF-8."""
MAX_STORED_LOCATIONS = 1000
"""The most record locations that a manifest stores for each count."""
MAX_SHOWN_LOCATIONS = 10
"""The most record locations that a message shows for each count."""

SampleFields = Mapping[str, Sequence[float] | Array]
"""The values of one sample, by field, as they are written to the cache."""


class SampleOrigin(NamedTuple):
    """Says which record a sample was made from, and where that record is in the raw files."""

    record: int
    """The record's number within its split, from 0."""
    window: int
    """The sample's index within the record, since a record longer than the cutoff becomes several samples."""
    file: int
    """An index into the manifest's `sources`."""
    line: int
    """The line of that file at which the record starts, from 1. In a file without lines, it is a running number."""


class CacheChunk(FrozenModel):
    """Describes the cached samples of one shard, which are stored as `NAME.FIELD.bin` and `NAME.FIELD.idx`."""

    name: str
    """The shard's name without `.tar`, plus the raw file's index if the samples point into a raw file."""
    samples: int
    """The number of samples in the chunk."""
    files: dict[str, str]
    """The SHA-256 of each of the chunk's files, its `corpus` or `tar` included, by name."""
    corpus: str | None = None
    """The name of a link to the pre-tokenized `.bin` that holds the chunk's tokens, or None if they were copied."""
    tar: str | None = None
    """The name of a link to the tar that holds the chunk's media, or None if it has no media."""
    offsets: Offsets = Offsets()
    """What to add to the record numbers and file indices in the chunk's `origin` field."""


def shift_origins(values: Array, offsets: Offsets) -> Array:
    """Returns the values of a chunk's `origin` field with the numbers that they have in the whole split."""
    shift = SampleOrigin(offsets.record, 0, offsets.file, 0)
    return (values.reshape(-1, len(shift)) + shift).ravel() if any(offsets) else values


class ByteRange(FrozenModel):
    """Names `size` consecutive bytes of a file, starting at `offset`."""

    file: str
    """The file's name within the cache's folder."""
    offset: int
    size: int


class CacheManifest(VersionedModel):
    """Describes one split, or one piece of a split, as one tokenizer and task encoded it."""

    format_version: int = 2
    dataset: str
    split: str
    holds: str = ""
    """The records' `RecordContent.kind`, such as "tagged_text". It is empty in an index of `MultiWebDataset`."""
    form: str | None = None
    """The sizes that all the records share, in words, such as "nodes of 4 features". None if they need share none."""
    sources: list[RawFile]
    """The raw files that the split was read from."""
    shards: list[ShardInfo] = Field(default_factory=list)
    """The shards that were encoded into these chunks."""
    labels: list[str]
    """The split's own classes or entity types, sorted. A label id in a field indexes this list, not the model's."""
    label_fields: dict[str, int] = Field(default_factory=dict)
    """Maps each field that holds label ids to their stride: every so many values, from the first, are such ids."""
    dtypes: dict[str, str]
    """The NumPy dtype of each field."""
    chunks: list[CacheChunk]
    counts: Counter[str]
    """How many times the task had to split, truncate, replace or leave out something, by a description of each."""
    noted: dict[str, list[tuple[int, int]]] = Field(default_factory=dict)
    """The index in `sources` and the line of the first records behind each of the `counts`."""

    def locations(self, count_name: str) -> list[str]:
        """Returns `file:line` for the first records behind one of the `counts`."""
        return [f"{self.sources[file].name}:{line}" for file, line in self.noted.get(count_name, ())]

    def format_counts(self) -> Iterator[str]:
        """Yields a line of text for each of the `counts`, with the locations of its first records."""
        for name, count in self.counts.items():
            by_file = groupby(self.noted.get(name, [])[:MAX_SHOWN_LOCATIONS], key=lambda location: location[0])
            files = (f"{self.sources[file].name}:{', '.join(str(line) for _, line in at)}" for file, at in by_file)
            yield f"{name}: {count:,} ({'; '.join(files)}{', ...' if count > MAX_SHOWN_LOCATIONS else ''})."

    @property
    def name(self) -> str:
        """The split's full name, as `dataset/split`."""
        return f"{self.dataset}/{self.split}"

    @property
    def num_samples(self) -> int:
        """The number of samples in all the chunks."""
        return sum(chunk.samples for chunk in self.chunks)

    @property
    def files(self) -> dict[str, str]:
        """The digest of every file of the cache, by name."""
        return {name: digest for chunk in self.chunks for name, digest in chunk.files.items()}


def sample_key(split: str, record: int, window: int) -> str:
    """Returns a key such as `news/train/000000042#1`, where `split` is `news/train`. Window 0 gets no `#` suffix."""
    return f"{split}/{format_record_key(record)}#{window}" if window else f"{split}/{format_record_key(record)}"


def parse_sample_key(key: str) -> tuple[str, int, int]:
    """Returns the split, the record and the window that `sample_key` made a key from."""
    split, _, name = key.rpartition("/")
    record, _, window = name.partition("#")
    return split, int(record), int(window or 0)


@dataclass(slots=True)  # a frozen one takes three times as long to make
class Sample:
    """Holds one sample's values, by field, and the manifest of the cache that it is from."""

    fields: dict[str, Array]
    cache: CacheManifest
    rng_key: tuple[int, ...] = ()
    """The run's seed, the step and the sample's index in the training data, to seed noise. Empty outside training."""
    media: tuple[Array, ...] = ()
    """The bytes of each media item, as they are stored in the tar."""

    @property
    def origin(self) -> SampleOrigin:
        """The origin of the sample's first record."""
        return SampleOrigin(*self.fields[ORIGIN_FIELD][: len(SampleOrigin._fields)].tolist())

    def make_rng(self) -> np.random.RandomState:
        """Returns a generator for noise, which differs each time training sees the sample, and is fixed otherwise."""
        return np.random.RandomState(np.random.PCG64(derive_seed("noise", *(self.rng_key or self.origin[:2]))))

    @property
    def key(self) -> str:
        """The key that identifies the sample among all datasets."""
        return sample_key(self.cache.name, *self.origin[:2])

    @property
    def source(self) -> str:
        """The location in the raw files of the sample's first record."""
        return self.sources[0]

    @property
    def sources(self) -> list[str]:
        """The location in the raw files of each record that the sample has text from."""
        origins = self.fields[ORIGIN_FIELD].reshape(-1, len(SampleOrigin._fields)).tolist()
        item = self.fields[ITEM_NAME_FIELD].tobytes().decode() if ITEM_NAME_FIELD in self.fields else None
        return [format_location(self.cache.sources[file].name, line, item) for *_, file, line in origins]
