"""Defines blocks, the units in which training data is copied to a node, and reads samples from them.

To stage a block is to copy it to the node's own disk from the token cache, the tokenized data on the shared filesystem.
The plan, which fixes the samples of every step, decides where the blocks begin.
"""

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
"""The most bytes that are read at once."""
MAX_MMAPS = 40_000
"""The most memory maps that a `BlockReader` keeps open. Linux allows a process 65,530."""


class Block(FrozenModel):
    """Describes consecutive samples of one dataset, which are staged together as one file."""

    dataset: int
    """The index of the dataset among the run's training datasets."""
    first_sample: int
    """The index of the block's first sample, counted over all datasets."""
    lane: int
    """The fixed partition of the data that the block is in. With `partition_by: local`, a node copies whole lanes."""
    extents: list[ByteRange]
    """The block's bytes in the token cache's files. The staged copy holds these ranges back to back."""
    bytes: int
    """The size of the block, which is that of all its extents."""
    sha256: str
    """The digest of the block's bytes, which is also the name of the staged copy."""


class StagingManifest(VersionedModel):
    """Lists all blocks of a run's training data, in the order of their samples."""

    blocks: list[Block]


def iter_block_extents(readers: Sequence[CacheReader], bounds: Array) -> Iterator[tuple[int, list[ByteRange]]]:
    """Yields each block's dataset index and byte ranges. Block i has the samples `bounds[i]:bounds[i + 1]`."""
    chunks = [(dataset, chunk) for dataset, reader in enumerate(readers) for chunk in reader.cache.chunks]
    chunk_starts = [0, *accumulate(chunk.samples for _, chunk in chunks)]
    for start, stop in pairwise(bounds.tolist()):
        index = bisect_right(chunk_starts, start) - 1
        dataset, chunk = chunks[index]
        yield dataset, readers[dataset].byte_ranges(chunk, start - chunk_starts[index], stop - chunk_starts[index])


def build_staging_manifest(readers: Sequence[CacheReader], bounds: Array, lanes: Array) -> StagingManifest:
    """Reads and hashes every block, given the plan's sample `bounds` between the blocks and each block's lane."""
    blocks, block_extents = [], iter_block_extents(readers, bounds)
    for start, lane, (dataset, extents) in zip(bounds[:-1].tolist(), lanes.tolist(), block_extents, strict=True):
        digest = hashlib.sha256()
        for data in _read_extents(readers[dataset].folder, extents):
            digest.update(data)
        size, sha256 = sum(extent.size for extent in extents), digest.hexdigest()
        blocks.append(Block(dataset=dataset, first_sample=start, lane=lane, extents=extents, bytes=size, sha256=sha256))
    return StagingManifest(blocks=blocks)


def read_verified_block(folder: Path, block: Block) -> Iterator[bytes]:
    """Yields a block's bytes from the token cache in `folder`, and raises at the end if their digest is wrong.

    The bytes come in several reads, since a block of media is as large as a shard.
    """
    digest = hashlib.sha256()
    for data in _read_extents(folder, block.extents):
        digest.update(data)
        yield data
    if digest.hexdigest() != block.sha256:
        chunk = folder / block.extents[0].file.partition(".")[0]
        fix = "Restore it with `snakemake --forcerun encode`; the checkpoints are kept."
        raise ShardlineError(f"{chunk}.* no longer holds the data that was planned. {fix}")


def _read_extents(folder: Path, extents: Sequence[ByteRange]) -> Iterator[bytes]:
    for extent in extents:
        with (folder / extent.file).open("rb") as file:
            file.seek(extent.offset)
            yield from (file.read(min(READ_SIZE, extent.size - start)) for start in range(0, extent.size, READ_SIZE))


class BlockReader:
    """Reads samples from the copies in `staged_dir`, or from the token caches if that is None.

    A sample's index counts through the datasets as they are stored, and not in the order of training.
    """

    def __init__(self, readers: Sequence[CacheReader], blocks: Sequence[Block], staged_dir: Path | None) -> None:
        self._folders = [reader.folder for reader in readers]
        self._caches: list[CacheManifest] = [reader.cache for reader in readers]
        self._joinable = find_joinable_dtypes(self._caches)
        self._chunks = [chunk for cache in self._caches for chunk in cache.chunks]
        self._chunk_starts = [0, *accumulate(chunk.samples for chunk in self._chunks)]
        self._blocks = blocks
        self._block_starts = [block.first_sample for block in blocks]
        self._staged_dir = staged_dir
        mmaps_per_block = 1 if staged_dir else max((len(block.extents) for block in blocks), default=1)
        self._open_block = lru_cache(MAX_MMAPS // mmaps_per_block)(self._mmap_block)

    def __call__(self, sample: int) -> Sample:
        """Returns one sample, whose arrays are memory-mapped."""
        index = bisect_right(self._block_starts, sample) - 1
        return self._open_block(index)[sample - self._block_starts[index]]

    def select(self, samples: Sequence[int], seed: int, step: int) -> LazySampleBatch:
        """Returns the samples as a batch that is read on demand. `seed` and `step` seed the batch's random draws."""
        starts, open_block = self._block_starts, self._open_block
        indices = [bisect_right(starts, sample) - 1 for sample in samples]
        rows = [(open_block(index), sample - starts[index]) for index, sample in zip(indices, samples, strict=True)]
        return LazySampleBatch(samples, rows, (seed, step), self._joinable)

    def _mmap_block(self, index: int) -> SampleRange:
        block = self._blocks[index]
        if self._staged_dir:
            whole = mmap_byte_range(self._staged_dir, ByteRange(file=block.sha256, offset=0, size=block.bytes))
            buffers = np.split(whole, list(accumulate(extent.size for extent in block.extents))[:-1])
        else:
            buffers = [mmap_byte_range(self._folders[block.dataset], extent) for extent in block.extents]
        chunk = self._chunks[bisect_right(self._chunk_starts, block.first_sample) - 1]
        return SampleRange(self._caches[block.dataset], buffers, chunk.offsets)
