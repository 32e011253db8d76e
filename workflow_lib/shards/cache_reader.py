"""Reads the token cache, through memory maps."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import digest_value, find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.cache import (
    CORPUS_SPANS_FIELD,
    INPUT_IDS,
    ITEM_NAME_FIELD,
    MEDIA_FIELD,
    ORIGIN_FIELD,
    ByteRange,
    CacheChunk,
    CacheManifest,
    Sample,
)
from workflow_lib.shards.indexed import INDEX_HEADER, LENGTH_DTYPE


class SampleRange:
    """Consecutive samples, read from a pair of buffers (lengths, values) for each field, and one for any media."""

    def __init__(self, cache: CacheManifest, buffers: Sequence[Array]) -> None:
        self.cache, self.split_name = cache, cache.name
        *buffers, self._tar = buffers if len(buffers) % 2 else [*buffers, np.empty(0)]
        self._values = {
            field: raw.view(dtype) for (field, dtype), raw in zip(cache.dtypes.items(), buffers[1::2], strict=True)
        }
        self._fields = list(
            zip(self._values, map(_cumulative_offsets, buffers[::2]), self._values.values(), strict=True)
        )
        # Cast from bytes: in a staged block they are not aligned, and NumPy's own view of those cannot be indexed.
        self.columns: dict[str, tuple[memoryview, memoryview]] = {
            field: (bounds, values.view(np.uint8).data.cast(values.dtype.char))  # type: ignore[arg-type, misc]
            for field, bounds, values in self._fields
            if values.dtype.kind in "iu"
        }
        self._tar_start = int(self._values[MEDIA_FIELD][::2].min()) if len(self._tar) else None

    def __getitem__(self, index: int) -> Sample:
        fields, following = {}, index + 1
        for field, bounds, values in self._fields:
            fields[field] = values[bounds[index] : bounds[following]]
        if CORPUS_SPANS_FIELD in fields:
            pieces = (fields[CORPUS_SPANS_FIELD] - self._values[CORPUS_SPANS_FIELD][0]).reshape(-1, 2)
            fields[INPUT_IDS] = np.concatenate([self._values[INPUT_IDS][start:end] for start, end in pieces])
        if self._tar_start is None:
            return Sample(fields, self.cache)
        places = (fields[MEDIA_FIELD].reshape(-1, 2) - [self._tar_start, 0]).tolist()
        return Sample(fields, self.cache, media=tuple(self._tar[start : start + size] for start, size in places))


def _cumulative_offsets(raw_lengths: Array) -> memoryview:
    """Where each sample's values start, and the last one's end. A memoryview gives plain integers, and so quickly."""
    bounds = np.append(0, np.cumsum(raw_lengths.view(LENGTH_DTYPE), dtype=np.int64))
    return bounds.astype(np.min_scalar_type(bounds[-1])).data


def mmap_byte_range(folder: Path, byte_range: ByteRange) -> Array:
    """Through Arrow, whose maps hold no file descriptor: a rank keeps thousands of them."""
    import pyarrow

    if not byte_range.size:
        return np.empty(0, dtype=np.uint8)
    with pyarrow.memory_map(str(folder / byte_range.file)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8, byte_range.size, byte_range.offset)


@dataclass(frozen=True)
class CacheReader:
    folder: Path
    cache: CacheManifest

    def verify(self) -> None:
        if changed := find_changed_files(self.folder, self.cache.files):
            raise ShardlineError(
                f"{self.folder / changed[0]} is missing or damaged. "
                "Rebuild the token cache with `snakemake --forcerun encode`."
            )

    def read_lengths(self, field: str = INPUT_IDS) -> Array:
        return np.concatenate([self._read_chunk_lengths(chunk, field) for chunk in self.cache.chunks])

    def read_values(self, field: str) -> Array:
        """Every sample's values, back to back."""
        files = [self.folder / f"{chunk.name}.{field}.bin" for chunk in self.cache.chunks]
        return np.concatenate([np.fromfile(file, dtype=self.cache.dtypes[field]) for file in files])

    def read_ragged(self, chunk: CacheChunk, field: str) -> tuple[Array, Array]:
        """One field of one chunk: where each sample's values start, and all the values."""
        values = np.fromfile(self.folder / f"{chunk.name}.{field}.bin", dtype=self.cache.dtypes[field])
        return np.append(0, np.cumsum(self._read_chunk_lengths(chunk, field))), values

    def content_digest(self) -> str:
        """Of what a model would learn from: not of names, line numbers or how it is cut into files."""
        digests = {}
        for field in self.cache.dtypes.keys() - {ORIGIN_FIELD, CORPUS_SPANS_FIELD, MEDIA_FIELD, ITEM_NAME_FIELD}:
            digest = hashlib.sha256(self.read_lengths(field).tobytes())
            for chunk in self.cache.chunks:
                if chunk.corpus and field == INPUT_IDS:
                    digest.update(b"".join(sample.fields[field].tobytes() for sample in self.read_chunk(chunk)))
                else:
                    digest.update((self.folder / f"{chunk.name}.{field}.bin").read_bytes())
            digests[field] = digest.hexdigest()
        return digest_value([digests, self.cache.labels])

    def byte_ranges(self, chunk: CacheChunk, start: int, stop: int) -> list[ByteRange]:
        """The bytes that `SampleRange` needs for these samples of a chunk."""
        extents = {}
        for field, dtype in self.cache.dtypes.items():
            sizes = self._read_chunk_lengths(chunk, field).astype(np.int64) * np.dtype(dtype).itemsize
            prefix, width = f"{chunk.name}.{field}", LENGTH_DTYPE.itemsize
            extents[field] = [
                ByteRange(file=f"{prefix}.idx", offset=INDEX_HEADER.size + start * width, size=(stop - start) * width),
                ByteRange(file=f"{prefix}.bin", offset=int(sizes[:start].sum()), size=int(sizes[start:stop].sum())),
            ]
        if chunk.corpus:
            places = mmap_byte_range(self.folder, extents[CORPUS_SPANS_FIELD][1]).view(
                self.cache.dtypes[CORPUS_SPANS_FIELD]
            )
            first, end = (places[[0, -1]] * np.dtype(self.cache.dtypes[INPUT_IDS]).itemsize).tolist()
            extents[INPUT_IDS][1] = ByteRange(file=chunk.corpus, offset=first, size=end - first)
        found = [extent for pair in extents.values() for extent in pair]
        if chunk.tar:
            offsets, sizes = (
                mmap_byte_range(self.folder, extents[MEDIA_FIELD][1])
                .view(self.cache.dtypes[MEDIA_FIELD])
                .reshape(-1, 2)
                .T
            )
            found.append(ByteRange(file=chunk.tar, offset=offsets.min(), size=(offsets + sizes).max() - offsets.min()))
        return found

    def open_chunk(self, index: int) -> SampleRange:
        return self._open_chunk(self.cache.chunks[index])

    def _open_chunk(self, chunk: CacheChunk) -> SampleRange:
        return SampleRange(
            self.cache, [mmap_byte_range(self.folder, each) for each in self.byte_ranges(chunk, 0, chunk.samples)]
        )

    def read_chunk(self, chunk: CacheChunk) -> list[Sample]:
        samples = self._open_chunk(chunk)
        return [samples[index] for index in range(chunk.samples)]

    def __iter__(self) -> Iterator[Sample]:
        for chunk in self.cache.chunks:
            yield from self.read_chunk(chunk)

    def _read_chunk_lengths(self, chunk: CacheChunk, field: str) -> Array:
        path = self.folder / f"{chunk.name}.{field}.idx"
        return np.fromfile(path, dtype=LENGTH_DTYPE, count=chunk.samples, offset=INDEX_HEADER.size)
