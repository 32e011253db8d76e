"""Blocks, the unit of copying: what each one holds, and how samples are read from them."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.shards.cache import ByteRange, CacheManifest, Sample
from workflow_lib.shards.cache_reader import CacheReader, SampleRange, mmap_byte_range
from workflow_lib.shards.sample_batch import LazySampleBatch, find_joinable_dtypes

READ_SIZE = 1 << 23
MAX_MMAPS = 40_000
"""Linux allows a process 65,530 memory maps."""


class Block(FrozenModel):
    """Consecutive samples of one dataset. Its staged copy is its extents, back to back."""

    dataset: int
    first_sample: int
    lane: int
    extents: list[ByteRange]
    bytes: int
    sha256: str


class StagingManifest(VersionedModel):
    blocks: list[Block]


def iter_block_extents(readers: Sequence[CacheReader], bounds: Array) -> Iterator[tuple[int, list[ByteRange]]]:
    """For each block, its dataset and its bytes."""
    chunks = [(dataset, chunk) for dataset, reader in enumerate(readers) for chunk in reader.cache.chunks]
    chunk_starts = [0, *accumulate(chunk.samples for _, chunk in chunks)]
    for start, stop in pairwise(bounds.tolist()):
        number = bisect_right(chunk_starts, start) - 1
        dataset, chunk = chunks[number]
        yield dataset, readers[dataset].byte_ranges(chunk, start - chunk_starts[number], stop - chunk_starts[number])


def build_staging_manifest(readers: Sequence[CacheReader], bounds: Array, lanes: Array) -> StagingManifest:
    blocks, places = [], zip(bounds[:-1].tolist(), lanes.tolist(), strict=True)
    for (start, lane), (dataset, extents) in zip(places, iter_block_extents(readers, bounds), strict=True):
        digest = hashlib.sha256()
        for piece in _read_extents(readers[dataset].folder, extents):
            digest.update(piece)
        blocks.append(
            Block(
                dataset=dataset,
                first_sample=start,
                lane=lane,
                extents=extents,
                bytes=sum(extent.size for extent in extents),
                sha256=digest.hexdigest(),
            )
        )
    return StagingManifest(blocks=blocks)


def read_verified_block(folder: Path, block: Block) -> Iterator[bytes]:
    """In pieces, since a block of media is as large as a shard. It raises after the last."""
    digest = hashlib.sha256()
    for piece in _read_extents(folder, block.extents):
        digest.update(piece)
        yield piece
    if digest.hexdigest() != block.sha256:
        chunk = folder / block.extents[0].file.partition(".")[0]
        raise ShardlineError(
            f"{chunk}.* no longer holds the data that was planned. "
            "Restore it with `snakemake --forcerun encode`; the checkpoints are kept."
        )


def _read_extents(folder: Path, extents: Sequence[ByteRange]) -> Iterator[bytes]:
    for extent in extents:
        with (folder / extent.file).open("rb") as file:
            file.seek(extent.offset)
            yield from (file.read(min(READ_SIZE, extent.size - start)) for start in range(0, extent.size, READ_SIZE))


class BlockReader:
    """Samples by their number in the plan, from the staged copies or else in place."""

    def __init__(self, readers: Sequence[CacheReader], blocks: Sequence[Block], staged_dir: Path | None) -> None:
        self._folders = [reader.folder for reader in readers]
        self._caches: list[CacheManifest] = [reader.cache for reader in readers]
        self._joinable = find_joinable_dtypes(self._caches)
        self._blocks = blocks
        self._block_starts = [block.first_sample for block in blocks]
        self._staged_dir = staged_dir
        maps_a_block = 1 if staged_dir else max((len(block.extents) for block in blocks), default=1)
        self._open_block = lru_cache(MAX_MMAPS // maps_a_block)(self._mmap_block)

    def __call__(self, sample: int) -> Sample:
        number = bisect_right(self._block_starts, sample) - 1
        return self._open_block(number)[sample - self._block_starts[number]]

    def select(self, samples: Sequence[int], seed: int, step: int) -> LazySampleBatch:
        starts, opened = self._block_starts, self._open_block
        places = [(opened(at := bisect_right(starts, sample) - 1), sample - starts[at]) for sample in samples]
        return LazySampleBatch(samples, places, (seed, step), self._joinable)

    def _mmap_block(self, number: int) -> SampleRange:
        block = self._blocks[number]
        if self._staged_dir:
            whole = mmap_byte_range(self._staged_dir, ByteRange(file=block.sha256, offset=0, size=block.bytes))
            buffers = np.split(whole, list(accumulate(extent.size for extent in block.extents))[:-1])
        else:
            buffers = [mmap_byte_range(self._folders[block.dataset], extent) for extent in block.extents]
        return SampleRange(self._caches[block.dataset], buffers)
