"""Describes the converted pieces of a split, and joins them into the split's manifest.

A piece is a file, a run of a file's lines, or several small files. Its shards count records and files from its own
file on, so that they stay valid when files are added before it. Offsets turn those numbers into the split's. A part is
one parallel job's share of the pieces.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.files import PARTIAL_SUFFIX, link_file, list_dir, remove_path
from workflow_lib.core.findings import Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.shards.manifest import PIECES_FOLDER, Manifest, Offsets, RawFile, ShardInfo
from workflow_lib.shards.sketches import SketchFiles
from workflow_lib.shards.tars import shard_name


class FileSummary(FrozenModel):
    """Says how a raw file, or a piece of it, was read."""

    name: str
    description: str
    """What the reader detected, such as columns and tag scheme."""
    counts: Counter[str]
    """What the reader skipped or treated specially, by a noun."""


class PieceManifest(Manifest):
    """Describes the shards of one piece, which lie in `PIECES_FOLDER`. Its `sources` are the piece's own files."""

    name: str
    continues_file: bool
    """Whether the piece before it is from the same file."""
    numbers: tuple[int, int]
    """The number in the key of the piece's first entry, and the number after its last. Bad records count too."""
    summaries: list[FileSummary]


class PartManifest(VersionedModel):
    """Lists the converted pieces of one part, in order."""

    pieces: list[PieceManifest]


class PieceFiles(NamedTuple):
    """Names the files of one piece, other than its shards."""

    converted: Path
    rejects: Path
    validated: Path
    fingerprints: Path
    sketches: SketchFiles

    @classmethod
    def locate(cls, split_dir: Path, name: str) -> "PieceFiles":
        """Returns the paths for the piece with this name."""

        def path(suffix: str) -> Path:
            return split_dir / PIECES_FOLDER / f"{name}.{suffix}"

        sketches = SketchFiles(path("signatures.bin"), path("passages.bin"))
        return cls(path("converted.json"), path("rejects.jsonl"), path("validated.json"), path("hashes.npy"), sketches)


def read_pieces(part_manifests: Iterable[Path]) -> list[PieceManifest]:
    """Returns the pieces that these parts' manifests list."""
    return [piece for path in part_manifests for piece in PartManifest.read(path).pieces]


def compute_offsets(pieces: Sequence[PieceManifest]) -> list[Offsets]:
    """Returns the offsets of each of a split's pieces."""
    offsets, num_entries, num_files = [], 0, 0
    for piece in pieces:
        num_files += 0 if piece.continues_file else len(piece.sources)
        offsets.append(Offsets(num_entries - piece.numbers[0], num_files - len(piece.sources)))
        num_entries += piece.numbers[1] - piece.numbers[0]
    return offsets


def merge_pieces(pieces: Sequence[PieceManifest]) -> Manifest:
    """Returns the manifest of a whole split, in which the shards are named by their position."""
    shards, sources, labels = list[ShardInfo](), list[RawFile](), Counter[str]()
    for piece, offsets in zip(pieces, compute_offsets(pieces), strict=True):
        for shard in piece.shards:
            shards.append(shard.model_copy(update={"name": shard_name(len(shards)), "offsets": offsets}))
        sources += [] if piece.continues_file else piece.sources
        labels.update(piece.labels)
    summaries = (summary for piece in pieces for summary in piece.summaries)
    return Manifest(
        samples=sum(piece.samples for piece in pieces),
        shards=shards,
        sources=sources,
        labels=dict(sorted(labels.items())),
        notes=[*(note for piece in pieces for note in piece.notes), *format_summaries(summaries)],
        findings=Findings.merge(piece.findings for piece in pieces),
    )


def format_summaries(summaries: Iterable[FileSummary]) -> list[str]:
    """Returns what the readers detected and counted, with one line for all files that have the same description."""
    by_description: dict[str, list[FileSummary]] = {}
    for summary in summaries:
        by_description.setdefault(summary.description, []).append(summary)
    notes = []
    for description, alike in by_description.items():
        first, *others = dict.fromkeys(summary.name for summary in alike)
        counts = sum((summary.counts for summary in alike), Counter[str]())
        details = [description, *(format_count(count, noun) for noun, count in counts.items())]
        notes.append(f"{first}{f' and {len(others):,} more' if others else ''}: {', '.join(details)}")
    return notes


def sync_links(folder: Path, sources: Mapping[str, Path], is_owned: Callable[[str], bool]) -> None:
    """Makes each named file in `folder` a link to its source, and deletes the other files whose names `is_owned`."""
    missing = dict(sources)
    for path in list_dir(folder, is_owned):
        if (source := sources.get(path.name)) and os.path.samestat(path.lstat(), source.lstat()):
            del missing[path.name]
        else:
            remove_path(path)
    for name, source in missing.items():
        link_file(source, folder / name)


def remove_partial_files(folder: Path, piece_names: Iterable[str]) -> None:
    """Deletes what killed jobs left unfinished of these pieces. Other jobs may be writing other pieces meanwhile."""
    names = set(piece_names)
    for path in list_dir(folder, lambda name: name.endswith(PARTIAL_SUFFIX) and get_piece_name(name) in names):
        remove_path(path)


def get_piece_name(file_name: str) -> str:
    """Returns the piece that a file is of, from a name such as `PIECE.rejects.jsonl` or `PIECE_0.tar`."""
    return file_name.lstrip(".").partition(".")[0].partition("_")[0]
