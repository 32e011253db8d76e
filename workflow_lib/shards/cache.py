"""The token cache: a chunk per shard, and in each chunk one ragged array per field."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from workflow_lib.core.digests import changed_files, derive_seed, digest_file, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import remove_partials
from workflow_lib.core.records import record_key, source_place
from workflow_lib.core.settings import Frozen, Stored
from workflow_lib.shards.indexed import HEADER, LENGTH_DTYPE, write_indexed
from workflow_lib.shards.manifest import RawFile, Shard

INPUT_IDS = "input_ids"
TOKEN_TYPES = "token_type_ids"
"""Which text of a pair each token is of. Of preferences, 1 is the chosen conversation and 2 the rejected."""
TARGETS = "targets"
"""One number: how many terms the sample adds to the loss."""
ORIGIN = "origin"
"""An `Origin` for each record that the sample draws on."""
PLACES = "places"
"""Where tokens are read in place: the start and end, in the corpus, of each piece of the sample."""
MEDIA = "media"
"""The offset and size, in the chunk's tar, of each of the sample's media."""
ITEM = "item"
"""The record's name within its raw file, in UTF-8."""
NOTED_PLACES = 1000
SHOWN_PLACES = 10

Array = NDArray[Any]
Fields = Mapping[str, Sequence[float] | Array]


class Origin(NamedTuple):
    record: int
    window: int
    """A record longer than the cutoff becomes several samples."""
    file: int
    line: int


class Chunk(Frozen):
    name: str
    samples: int
    files: dict[str, str]
    corpus: str | None = None
    """A link to the raw file that holds its tokens, where they are read in place."""
    tar: str | None = None
    """A link to the shard that holds its media."""


class Extent(Frozen):
    """A run of bytes in one file."""

    file: str
    offset: int
    size: int


class Cache(Stored):
    """One split, or one part of it, as one tokenizer and task encoded it."""

    dataset: str
    split: str
    holds: str = ""
    """The kind of its records."""
    form: str | None = None
    sources: list[RawFile]
    shards: list[Shard] = Field(default_factory=list)
    labels: list[str]
    """What the label numbers in the fields mean."""
    dtypes: dict[str, str]
    chunks: list[Chunk]
    counts: Counter[str]
    """Whatever the task had to split, cut, replace or leave out."""
    noted: dict[str, list[tuple[int, int]]] = Field(default_factory=dict)
    """The file and line of the first records that each count is of."""

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        chunks = sorted((chunk for part in parts for chunk in part.chunks), key=lambda chunk: chunk.name)
        counts = sum((part.counts for part in parts), Counter[str]())
        noted = {
            what: sorted(at for part in parts for at in part.noted.get(what, ()))[:NOTED_PLACES] for what in counts
        }
        shards = sorted((shard for part in parts for shard in part.shards), key=lambda shard: shard.name)
        return parts[0].model_copy(update={"shards": shards, "chunks": chunks, "counts": counts, "noted": noted})

    def places(self, what: str) -> list[str]:
        return [f"{self.sources[file].name}:{line}" for file, line in self.noted.get(what, ())]

    def notes(self) -> Iterator[str]:
        for what, count in self.counts.items():
            by_file = groupby(self.noted.get(what, [])[:SHOWN_PLACES], key=lambda place: place[0])
            files = (f"{self.sources[file].name}:{', '.join(str(line) for _, line in at)}" for file, at in by_file)
            yield f"{what}: {count:,} ({'; '.join(files)}{', ...' * (count > SHOWN_PLACES)})."

    @property
    def samples(self) -> int:
        return sum(chunk.samples for chunk in self.chunks)

    @property
    def files(self) -> dict[str, str]:
        return {name: digest for chunk in self.chunks for name, digest in chunk.files.items()}


@dataclass(slots=True)  # a frozen one takes three times as long to make
class Sample:
    fields: dict[str, Array]
    cache: Cache
    draw: tuple[int, ...] = ()
    """In training: the seed, the step and the sample's number."""
    media: tuple[Array, ...] = ()
    """The bytes of each, as they lie in the tar."""

    @property
    def origin(self) -> Origin:
        return Origin(*self.fields[ORIGIN][: len(Origin._fields)].tolist())

    def random(self) -> np.random.RandomState:
        """For noise: other at each visit in training, always the same in a held-out split."""
        return np.random.RandomState(np.random.PCG64(derive_seed("noise", *(self.draw or self.origin[:2]))))

    @property
    def key(self) -> str:
        origin, cache = self.fields[ORIGIN], self.cache
        key = f"{cache.dataset}/{cache.split}/{record_key(origin.item(0))}"
        return f"{key}#{window}" if (window := origin.item(1)) else key

    @property
    def source(self) -> str:
        """Where it begins."""
        return self.sources[0]

    @property
    def sources(self) -> list[str]:
        origins = self.fields[ORIGIN].reshape(-1, len(Origin._fields)).tolist()
        item = self.fields[ITEM].tobytes().decode() if ITEM in self.fields else None
        return [source_place(self.cache.sources[file].name, line, item) for *_, file, line in origins]


def write_chunk(
    folder: Path, name: str, samples: Sequence[Fields], dtypes: Mapping[str, str], linked: tuple[str, str] | None = None
) -> Chunk:
    """`linked` is the name and digest of the file that `places` or `media` point into. Its bytes are not written."""
    corpus, tar = (linked[0] if linked and field in dtypes else None for field in (PLACES, MEDIA))
    remove_partials(folder, f"{name}.")
    files = []
    for field, dtype in dtypes.items():
        sequences = [sample[field] for sample in samples]
        files += write_indexed(folder / f"{name}.{field}", sequences, dtype, values=not corpus or field != INPUT_IDS)
    digests = {file.name: digest_file(file) for file in files} | dict([linked] if linked else [])
    return Chunk(name=name, samples=len(samples), files=digests, corpus=corpus, tar=tar)


class SampleRange:
    """Consecutive samples, read from a pair of buffers (lengths, values) for each field, and one for any media."""

    def __init__(self, cache: Cache, buffers: Sequence[Array]) -> None:
        self._cache = cache
        *buffers, self._tar = buffers if len(buffers) % 2 else [*buffers, np.empty(0)]
        self._values = {
            field: raw.view(dtype) for (field, dtype), raw in zip(cache.dtypes.items(), buffers[1::2], strict=True)
        }
        self._fields = list(zip(self._values, map(_bounds, buffers[::2]), self._values.values(), strict=True))
        self._tar_start = int(self._values[MEDIA][::2].min()) if len(self._tar) else None

    def __getitem__(self, index: int) -> Sample:
        fields, following = {}, index + 1
        for field, bounds, values in self._fields:
            fields[field] = values[bounds[index] : bounds[following]]
        if PLACES in fields:
            pieces = (fields[PLACES] - self._values[PLACES][0]).reshape(-1, 2)
            fields[INPUT_IDS] = np.concatenate([self._values[INPUT_IDS][start:end] for start, end in pieces])
        if self._tar_start is None:
            return Sample(fields, self._cache)
        places = (fields[MEDIA].reshape(-1, 2) - [self._tar_start, 0]).tolist()
        return Sample(fields, self._cache, media=tuple(self._tar[start : start + size] for start, size in places))


def _bounds(raw_lengths: Array) -> memoryview:
    """Where each sample's values start, and the last one's end. A memoryview gives plain integers, and so quickly."""
    bounds = np.append(0, np.cumsum(raw_lengths.view(LENGTH_DTYPE), dtype=np.int64))
    return bounds.astype(np.min_scalar_type(bounds[-1])).data


def map_extent(folder: Path, extent: Extent) -> Array:
    """Through Arrow, whose maps hold no file descriptor: a rank keeps thousands of them."""
    import pyarrow

    if not extent.size:
        return np.empty(0, dtype=np.uint8)
    with pyarrow.memory_map(str(folder / extent.file)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8, extent.size, extent.offset)


@dataclass(frozen=True)
class CacheReader:
    folder: Path
    cache: Cache

    def verify(self) -> None:
        if changed := changed_files(self.folder, self.cache.files):
            raise ShardlineError(
                f"{self.folder / changed[0]} is missing or damaged. "
                "Rebuild the token cache with `snakemake --forcerun encode`."
            )

    def lengths(self, field: str = INPUT_IDS) -> Array:
        return np.concatenate([self._lengths(chunk, field) for chunk in self.cache.chunks])

    def values(self, field: str) -> Array:
        """Every sample's values, back to back."""
        files = [self.folder / f"{chunk.name}.{field}.bin" for chunk in self.cache.chunks]
        return np.concatenate([np.fromfile(file, dtype=self.cache.dtypes[field]) for file in files])

    def ragged(self, chunk: Chunk, field: str) -> tuple[Array, Array]:
        """One field of one chunk: where each sample's values start, and all the values."""
        values = np.fromfile(self.folder / f"{chunk.name}.{field}.bin", dtype=self.cache.dtypes[field])
        return np.append(0, np.cumsum(self._lengths(chunk, field))), values

    def content_digest(self) -> str:
        """Of what a model would learn from: not of names, line numbers or how it is cut into files."""
        digests = {}
        for field in self.cache.dtypes.keys() - {ORIGIN, PLACES, MEDIA, ITEM}:
            digest = hashlib.sha256(self.lengths(field).tobytes())
            for chunk in self.cache.chunks:
                if chunk.corpus and field == INPUT_IDS:
                    digest.update(b"".join(sample.fields[field].tobytes() for sample in self.read_chunk(chunk)))
                else:
                    digest.update((self.folder / f"{chunk.name}.{field}.bin").read_bytes())
            digests[field] = digest.hexdigest()
        return digest_value([digests, self.cache.labels])

    def extents(self, chunk: Chunk, start: int, stop: int) -> list[Extent]:
        """The bytes that `SampleRange` needs for these samples of a chunk."""
        extents = {}
        for field, dtype in self.cache.dtypes.items():
            sizes = self._lengths(chunk, field).astype(np.int64) * np.dtype(dtype).itemsize
            prefix, width = f"{chunk.name}.{field}", LENGTH_DTYPE.itemsize
            extents[field] = [
                Extent(file=f"{prefix}.idx", offset=HEADER.size + start * width, size=(stop - start) * width),
                Extent(file=f"{prefix}.bin", offset=int(sizes[:start].sum()), size=int(sizes[start:stop].sum())),
            ]
        if chunk.corpus:
            places = map_extent(self.folder, extents[PLACES][1]).view(self.cache.dtypes[PLACES])
            first, end = (places[[0, -1]] * np.dtype(self.cache.dtypes[INPUT_IDS]).itemsize).tolist()
            extents[INPUT_IDS][1] = Extent(file=chunk.corpus, offset=first, size=end - first)
        found = [extent for pair in extents.values() for extent in pair]
        if chunk.tar:
            offsets, sizes = map_extent(self.folder, extents[MEDIA][1]).view(self.cache.dtypes[MEDIA]).reshape(-1, 2).T
            found.append(Extent(file=chunk.tar, offset=offsets.min(), size=(offsets + sizes).max() - offsets.min()))
        return found

    def open_chunk(self, number: int) -> SampleRange:
        return self._open(self.cache.chunks[number])

    def _open(self, chunk: Chunk) -> SampleRange:
        return SampleRange(
            self.cache, [map_extent(self.folder, each) for each in self.extents(chunk, 0, chunk.samples)]
        )

    def read_chunk(self, chunk: Chunk) -> list[Sample]:
        samples = self._open(chunk)
        return [samples[index] for index in range(chunk.samples)]

    def __iter__(self) -> Iterator[Sample]:
        for chunk in self.cache.chunks:
            yield from self.read_chunk(chunk)

    def _lengths(self, chunk: Chunk, field: str) -> Array:
        path = self.folder / f"{chunk.name}.{field}.idx"
        return np.fromfile(path, dtype=LENGTH_DTYPE, count=chunk.samples, offset=HEADER.size)
