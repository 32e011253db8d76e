"""Reads the token cache, through memory maps.

The cache holds a split's tokenized samples in chunks, one for each shard. A chunk stores each field, such as
`input_ids`, as a `.bin` file of values and an `.idx` file of how many belong to each sample.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array, concat_lazily
from workflow_lib.core.digests import digest_value, find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards import cache as schema
from workflow_lib.shards.cache import (
    CORPUS_SPANS_FIELD,
    INPUT_IDS,
    ORIGIN_FIELD,
    ByteRange,
    CacheChunk,
    CacheManifest,
    Sample,
)
from workflow_lib.shards.indexed import INDEX_HEADER, LENGTH_DTYPE
from workflow_lib.shards.manifest import Offsets

_LOCATION_FIELDS = {ORIGIN_FIELD, schema.CORPUS_SPANS_FIELD, schema.MEDIA_FIELD, schema.ITEM_NAME_FIELD}


class SampleRange:
    """Gives consecutive samples of a chunk by index, from the bytes that `CacheReader.byte_ranges` names.

    `buffers` has the lengths and then the values of each field, followed by the media's bytes if there are any.
    `cache` is the manifest of the samples' cache, and `split_name` its name as `dataset/split`. `offsets` are the
    chunk's.
    """

    def __init__(self, cache: CacheManifest, buffers: Sequence[Array], offsets: Offsets) -> None:
        self.cache, self.split_name, self.offsets = cache, cache.name, offsets
        *buffers, self._tar = buffers if len(buffers) % 2 else [*buffers, np.empty(0)]
        arrays = [raw.view(dtype) for dtype, raw in zip(cache.dtypes.values(), buffers[1::2], strict=True)]
        self._values = dict(zip(cache.dtypes, arrays, strict=True))
        self._fields = list(zip(cache.dtypes, map(_cumulative_offsets, buffers[::2]), arrays, strict=True))
        # Cast from bytes: in a staged block the values are unaligned, and NumPy's memoryview of them cannot be indexed.
        self.columns: dict[str, tuple[memoryview, memoryview]] = {
            field: (bounds, values.view(np.uint8).data.cast(values.dtype.char))  # type: ignore[arg-type, misc]
            for field, bounds, values in self._fields
            if values.dtype.kind in "iu"
        }
        """For each integer field, the offset at which each sample's values start, and all the values."""
        self._tar_start = int(self._values[schema.MEDIA_FIELD][::2].min()) if len(self._tar) else None

    def __getitem__(self, index: int) -> Sample:
        fields = {field: values[bounds[index] : bounds[index + 1]] for field, bounds, values in self._fields}
        fields[ORIGIN_FIELD] = schema.shift_origins(fields[ORIGIN_FIELD], self.offsets)
        if CORPUS_SPANS_FIELD in fields:
            spans = (fields[CORPUS_SPANS_FIELD] - self._values[CORPUS_SPANS_FIELD][0]).reshape(-1, 2)
            fields[INPUT_IDS] = np.concatenate([self._values[INPUT_IDS][start:end] for start, end in spans])
        if self._tar_start is None:
            return Sample(fields, self.cache)
        ranges = (fields[schema.MEDIA_FIELD].reshape(-1, 2) - [self._tar_start, 0]).tolist()
        return Sample(fields, self.cache, media=tuple(self._tar[start : start + size] for start, size in ranges))


def _cumulative_offsets(raw_lengths: Array) -> memoryview:
    """Returns where each sample's values start, and the last one's end, as a memoryview, which is quick to index."""
    bounds = np.append(0, np.cumsum(raw_lengths.view(LENGTH_DTYPE), dtype=np.int64))
    return bounds.astype(np.min_scalar_type(bounds[-1])).data


def mmap_byte_range(folder: Path, byte_range: ByteRange) -> Array:
    """Maps part of a file in `folder` into memory, as an array of bytes.

    It uses Arrow, whose maps hold no file descriptor, since a rank keeps thousands of them.
    """
    import pyarrow

    if not byte_range.size:
        return np.empty(0, dtype=np.uint8)
    with pyarrow.memory_map(str(folder / byte_range.file)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8, byte_range.size, byte_range.offset)


@dataclass(frozen=True)
class CacheReader:
    """Reads the token cache in `folder`, whose manifest is `cache`. Iterate over the reader to get its samples."""

    folder: Path
    cache: CacheManifest

    def verify(self) -> None:
        """Raises if any of the cache's files is missing or differs from its digest."""
        if changed := find_changed_files(self.folder, self.cache.files):
            hint = "Rebuild the token cache with `snakemake --forcerun encode`."
            raise ShardlineError(f"{self.folder / changed[0]} is missing or damaged. {hint}")

    def iter_lengths(self, field: str = INPUT_IDS) -> Iterator[Array]:
        """Yields, a chunk at a time, how many values each sample has in a field: by default, its number of tokens."""
        return (self._read_chunk_lengths(chunk, field) for chunk in self.cache.chunks)

    def find_max_length(self) -> int:
        """Returns the number of tokens in the longest sample."""
        return max((int(lengths.max(initial=0)) for lengths in self.iter_lengths()), default=0)

    def read_values(self, field: str) -> Array:
        """Returns one field's values for all the samples, concatenated. It cannot read tokens left in a raw corpus."""
        return concat_lazily(self.iter_values(field), self.cache.dtypes[field])

    def iter_values(self, field: str) -> Iterator[Array]:
        """Yields what `read_values` returns, a chunk at a time."""
        return (self._read_chunk_values(chunk, field) for chunk in self.cache.chunks)

    def read_record_indices(self) -> Array:
        """Returns the index of the record that each sample is from."""
        return self.read_values(ORIGIN_FIELD)[:: len(schema.SampleOrigin._fields)]

    def read_ragged(self, chunk: CacheChunk, field: str) -> tuple[Array, Array]:
        """Returns one field of one chunk: the offsets that bound each sample's values, and all the values."""
        return np.append(0, np.cumsum(self._read_chunk_lengths(chunk, field))), self._read_chunk_values(chunk, field)

    def content_digest(self) -> str:
        """Returns a digest of what a model would learn from, which ignores names, line numbers and chunk bounds."""
        digests = {}
        for field in self.cache.dtypes.keys() - _LOCATION_FIELDS:
            digest = hashlib.sha256()
            for lengths in self.iter_lengths(field):
                digest.update(lengths.data)
            for chunk in self.cache.chunks:
                if chunk.corpus and field == INPUT_IDS:
                    digest.update(b"".join(sample.fields[field].tobytes() for sample in self.read_chunk(chunk)))
                else:
                    digest.update((self.folder / f"{chunk.name}.{field}.bin").read_bytes())
            digests[field] = digest.hexdigest()
        return digest_value([digests, self.cache.labels])

    def byte_ranges(self, chunk: CacheChunk, start: int, stop: int) -> list[ByteRange]:
        """Returns the byte ranges that `SampleRange` needs for the samples of a chunk from `start` up to `stop`."""
        ranges, dtypes = {}, self.cache.dtypes
        for field, dtype in dtypes.items():
            sizes = self._read_chunk_lengths(chunk, field).astype(np.int64) * np.dtype(dtype).itemsize
            prefix, width = f"{chunk.name}.{field}", LENGTH_DTYPE.itemsize
            ranges[field] = [
                ByteRange(file=f"{prefix}.idx", offset=INDEX_HEADER.size + start * width, size=(stop - start) * width),
                ByteRange(file=f"{prefix}.bin", offset=int(sizes[:start].sum()), size=int(sizes[start:stop].sum())),
            ]
        if chunk.corpus:
            spans = mmap_byte_range(self.folder, ranges[CORPUS_SPANS_FIELD][1]).view(dtypes[CORPUS_SPANS_FIELD])
            first, end = (spans[[0, -1]] * np.dtype(dtypes[INPUT_IDS]).itemsize).tolist()
            ranges[INPUT_IDS][1] = ByteRange(file=chunk.corpus, offset=first, size=end - first)
        result = [byte_range for pair in ranges.values() for byte_range in pair]
        if chunk.tar:
            media = mmap_byte_range(self.folder, ranges[schema.MEDIA_FIELD][1]).view(dtypes[schema.MEDIA_FIELD])
            offsets, sizes = media.reshape(-1, 2).T
            result.append(ByteRange(file=chunk.tar, offset=offsets.min(), size=(offsets + sizes).max() - offsets.min()))
        return result

    def open_chunk(self, index: int) -> SampleRange:
        """Maps the chunk with this index into memory, for random access to its samples."""
        return self._open_chunk(self.cache.chunks[index])

    def _open_chunk(self, chunk: CacheChunk) -> SampleRange:
        buffers = [mmap_byte_range(self.folder, byte_range) for byte_range in self.byte_ranges(chunk, 0, chunk.samples)]
        return SampleRange(self.cache, buffers, chunk.offsets)

    def read_chunk(self, chunk: CacheChunk) -> list[Sample]:
        """Returns all the samples of a chunk."""
        samples = self._open_chunk(chunk)
        return [samples[index] for index in range(chunk.samples)]

    def __iter__(self) -> Iterator[Sample]:
        for chunk in self.cache.chunks:
            yield from self.read_chunk(chunk)

    def _read_chunk_values(self, chunk: CacheChunk, field: str) -> Array:
        values = np.fromfile(self.folder / f"{chunk.name}.{field}.bin", dtype=self.cache.dtypes[field])
        return schema.shift_origins(values, chunk.offsets) if field == ORIGIN_FIELD else values

    def _read_chunk_lengths(self, chunk: CacheChunk, field: str) -> Array:
        path = self.folder / f"{chunk.name}.{field}.idx"
        return np.fromfile(path, dtype=LENGTH_DTYPE, count=chunk.samples, offset=INDEX_HEADER.size)
