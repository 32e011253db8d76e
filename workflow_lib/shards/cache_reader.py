"""Reads the token cache, through memory maps."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import changed_files, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.cache import INPUT_IDS, ITEM, MEDIA, ORIGIN, PLACES, Cache, Chunk, Extent, Sample
from workflow_lib.shards.indexed import HEADER, LENGTH_DTYPE


class SampleRange:
    """Consecutive samples, read from a pair of buffers (lengths, values) for each field, and one for any media."""

    def __init__(self, cache: Cache, buffers: Sequence[Array]) -> None:
        self.cache, self.split = cache, cache.name
        *buffers, self._tar = buffers if len(buffers) % 2 else [*buffers, np.empty(0)]
        self._values = {
            field: raw.view(dtype) for (field, dtype), raw in zip(cache.dtypes.items(), buffers[1::2], strict=True)
        }
        self._fields = list(zip(self._values, map(_bounds, buffers[::2]), self._values.values(), strict=True))
        # Cast from bytes: in a staged block they are not aligned, and NumPy's own view of those cannot be indexed.
        self.columns: dict[str, tuple[memoryview, memoryview]] = {
            field: (bounds, values.view(np.uint8).data.cast(values.dtype.char))  # type: ignore[arg-type, misc]
            for field, bounds, values in self._fields
            if values.dtype.kind in "iu"
        }
        self._tar_start = int(self._values[MEDIA][::2].min()) if len(self._tar) else None

    def __getitem__(self, index: int) -> Sample:
        fields, following = {}, index + 1
        for field, bounds, values in self._fields:
            fields[field] = values[bounds[index] : bounds[following]]
        if PLACES in fields:
            pieces = (fields[PLACES] - self._values[PLACES][0]).reshape(-1, 2)
            fields[INPUT_IDS] = np.concatenate([self._values[INPUT_IDS][start:end] for start, end in pieces])
        if self._tar_start is None:
            return Sample(fields, self.cache)
        places = (fields[MEDIA].reshape(-1, 2) - [self._tar_start, 0]).tolist()
        return Sample(fields, self.cache, media=tuple(self._tar[start : start + size] for start, size in places))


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
