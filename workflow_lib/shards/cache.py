"""The token cache: a chunk per shard, and in each chunk one ragged array per field."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field

from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import derive_seed
from workflow_lib.core.records import format_location, format_record_key
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.shards.manifest import RawFile, ShardInfo

INPUT_IDS = "input_ids"
TOKEN_TYPE_IDS = "token_type_ids"
"""Which text of a pair each token is of. Of preferences, 1 is the chosen conversation and 2 the rejected."""
NUM_TARGETS_FIELD = "targets"
"""One number: how many terms the sample adds to the loss."""
ORIGIN_FIELD = "origin"
"""An `Origin` for each record that the sample draws on."""
CORPUS_SPANS_FIELD = "places"
"""Where tokens are read in place: the start and end, in the corpus, of each piece of the sample."""
MEDIA_FIELD = "media"
"""The offset and size, in the chunk's tar, of each of the sample's media."""
ITEM_NAME_FIELD = "item"
"""The record's name within its raw file, in UTF-8."""
MAX_STORED_LOCATIONS = 1000
MAX_SHOWN_LOCATIONS = 10

SampleFields = Mapping[str, Sequence[float] | Array]


class SampleOrigin(NamedTuple):
    record: int
    window: int
    """A record longer than the cutoff becomes several samples."""
    file: int
    line: int


class CacheChunk(FrozenModel):
    name: str
    samples: int
    files: dict[str, str]
    corpus: str | None = None
    """A link to the raw file that holds its tokens, where they are read in place."""
    tar: str | None = None
    """A link to the shard that holds its media."""


class ByteRange(FrozenModel):
    """A run of bytes in one file."""

    file: str
    offset: int
    size: int


class CacheManifest(VersionedModel):
    """One split, or one part of it, as one tokenizer and task encoded it."""

    dataset: str
    split: str
    holds: str = ""
    """The kind of its records."""
    form: str | None = None
    sources: list[RawFile]
    shards: list[ShardInfo] = Field(default_factory=list)
    labels: list[str]
    """What the label numbers in the fields mean."""
    dtypes: dict[str, str]
    chunks: list[CacheChunk]
    counts: Counter[str]
    """Whatever the task had to split, cut, replace or leave out."""
    noted: dict[str, list[tuple[int, int]]] = Field(default_factory=dict)
    """The file and line of the first records that each count is of."""

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        chunks = sorted((chunk for part in parts for chunk in part.chunks), key=lambda chunk: chunk.name)
        counts = sum((part.counts for part in parts), Counter[str]())
        noted = {
            what: sorted(at for part in parts for at in part.noted.get(what, ()))[:MAX_STORED_LOCATIONS]
            for what in counts
        }
        shards = sorted((shard for part in parts for shard in part.shards), key=lambda shard: shard.name)
        return parts[0].model_copy(update={"shards": shards, "chunks": chunks, "counts": counts, "noted": noted})

    def locations(self, count_name: str) -> list[str]:
        return [f"{self.sources[file].name}:{line}" for file, line in self.noted.get(count_name, ())]

    def format_counts(self) -> Iterator[str]:
        for what, count in self.counts.items():
            by_file = groupby(self.noted.get(what, [])[:MAX_SHOWN_LOCATIONS], key=lambda place: place[0])
            files = (f"{self.sources[file].name}:{', '.join(str(line) for _, line in at)}" for file, at in by_file)
            yield f"{what}: {count:,} ({'; '.join(files)}{', ...' * (count > MAX_SHOWN_LOCATIONS)})."

    @property
    def name(self) -> str:
        return f"{self.dataset}/{self.split}"

    @property
    def num_samples(self) -> int:
        return sum(chunk.samples for chunk in self.chunks)

    @property
    def files(self) -> dict[str, str]:
        return {name: digest for chunk in self.chunks for name, digest in chunk.files.items()}


def sample_key(split: str, record: int, window: int) -> str:
    return f"{split}/{format_record_key(record)}#{window}" if window else f"{split}/{format_record_key(record)}"


@dataclass(slots=True)  # a frozen one takes three times as long to make
class Sample:
    fields: dict[str, Array]
    cache: CacheManifest
    rng_key: tuple[int, ...] = ()
    """In training: the seed, the step and the sample's number."""
    media: tuple[Array, ...] = ()
    """The bytes of each, as they lie in the tar."""

    @property
    def origin(self) -> SampleOrigin:
        return SampleOrigin(*self.fields[ORIGIN_FIELD][: len(SampleOrigin._fields)].tolist())

    def make_rng(self) -> np.random.RandomState:
        """For noise: other at each visit in training, always the same in a held-out split."""
        return np.random.RandomState(np.random.PCG64(derive_seed("noise", *(self.rng_key or self.origin[:2]))))

    @property
    def key(self) -> str:
        return sample_key(self.cache.name, *self.origin[:2])

    @property
    def source(self) -> str:
        """Where it begins."""
        return self.sources[0]

    @property
    def sources(self) -> list[str]:
        origins = self.fields[ORIGIN_FIELD].reshape(-1, len(SampleOrigin._fields)).tolist()
        item = self.fields[ITEM_NAME_FIELD].tobytes().decode() if ITEM_NAME_FIELD in self.fields else None
        return [format_location(self.cache.sources[file].name, line, item) for *_, file, line in origins]
