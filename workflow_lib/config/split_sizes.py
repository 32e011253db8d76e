"""Estimates how large a split is from its raw files, and divides it into parts.

A part is the share of a split that one of several parallel jobs converts, validates and encodes.
"""

import math
from pathlib import PurePath

from workflow_lib.config.pieces import Piece, deal_pieces
from workflow_lib.config.raw_inputs import UNHASHED
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.sources.compression import COMPRESSION_SUFFIXES

PART_BYTES = 500_000_000
"""The uncompressed raw data in a part, under `parts: auto`."""
MAX_AUTO_PARTS = 64
"""Sites limit the jobs that a user may have in the queue."""
COMPRESSION_RATIO = 4
"""How much larger text is taken to be than its compressed file."""
_COMPRESSED_SUFFIXES = (*COMPRESSION_SUFFIXES, ".parquet", ".zip", ".tgz", ".xlsx")


def estimate_source_bytes(snapshot: ConfigSnapshot, dataset: str, split: str, with_downloads: bool = True) -> int:
    """Returns the uncompressed size of the files that a split is read from. A URL counts once it is fetched."""
    total = 0
    for file in snapshot.raw[dataset][split]:
        path = file.path(snapshot.layout)
        size = path.stat().st_size if file.is_download and with_downloads and path.exists() else file.size or 0
        is_compressed = file.is_from_hub or PurePath(file.name).suffix.lower() in _COMPRESSED_SUFFIXES
        total += size * COMPRESSION_RATIO if is_compressed else size
    return total


def estimate_split_bytes(snapshot: ConfigSnapshot, dataset: str, split: str, with_downloads: bool = True) -> int:
    """Returns the same as `estimate_source_bytes`, or the share of that which `divide` gives to the split."""
    ratios = snapshot.config.datasets[dataset].divide or {}
    share = ratios[split] / sum(ratios.values()) if split in ratios else 1
    return round(share * estimate_source_bytes(snapshot, dataset, split, with_downloads))


def count_parts(snapshot: ConfigSnapshot, dataset: str, split: str) -> int:
    """Returns a split's number of parts. A URL is not measured, so that fetching one leaves the number as it was.

    A number in `parts` is for the train split, or without one for the largest. The others have at most as many.
    """
    settings = snapshot.config.datasets[dataset]

    def size(name: str) -> int:
        return estimate_split_bytes(snapshot, dataset, name, with_downloads=False)

    by_size = max(1, math.ceil(size(split) / PART_BYTES))
    if settings.parts == "auto":
        pieces = snapshot.pieces[dataset, split]
        is_shared = not settings.divide and any(piece.can_be_shared for piece in pieces)
        may_be_cut = any(file.sha256 == UNHASHED for file in snapshot.raw[dataset][split])
        return min(by_size, MAX_AUTO_PARTS, by_size if is_shared or may_be_cut else len(pieces))
    main_split = TRAIN_SPLIT if TRAIN_SPLIT in settings.sources else max(settings.sources, key=size)
    return settings.parts if split == main_split else min(by_size, settings.parts)


def deal_split(snapshot: ConfigSnapshot, dataset: str, split: str) -> list[list[Piece]]:
    """Returns the pieces of each of a split's parts."""
    if (key := (dataset, split)) not in snapshot.dealt_pieces:
        # With `divide`, only parsing a record shows which shard it is in, so a share would parse everything.
        may_share = not snapshot.config.datasets[dataset].divide
        snapshot.dealt_pieces[key] = deal_pieces(snapshot.pieces[key], count_parts(snapshot, *key), may_share)
    return snapshot.dealt_pieces[key]
