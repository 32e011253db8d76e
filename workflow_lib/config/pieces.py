"""Divides a split's raw files into pieces, each of which is converted, validated and encoded on its own.

A piece is a span of a file (a run of its lines or row groups), a whole file, or several small files. A new or changed
file leaves the other pieces as they are. A part is one parallel job's share of the pieces.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate
from pathlib import PurePath
from typing import NamedTuple

from workflow_lib.config.raw_inputs import RawInput
from workflow_lib.core.digests import derive_seed, digest_value
from workflow_lib.sources.spans import Span

SMALL_FILE_BYTES = 1_000_000
"""Smaller files are joined into pieces of about this size, if the split has more than `MAX_SMALL_FILES` of them."""
MAX_SMALL_FILES = 64


class Piece(NamedTuple):
    """Names the raw data that one piece is read from."""

    name: str
    """Starts the names of the piece's files. It depends on no path, and on no position in the split."""
    files: tuple[RawInput, ...]
    key_prefix: str
    """Keeps the keys of this piece's records apart from those of other files, which count from 0 too."""
    span: Span | None = None
    share: tuple[int, int] = (0, 1)
    """(k, n) takes the kth of n runs of shards. It spreads a folder or table of media, which is quick to list."""

    @property
    def continues_file(self) -> bool:
        """Whether the piece before it is from the same file."""
        return bool(self.share[0] or (self.span and self.span.start))

    @property
    def size(self) -> float:
        """The piece's raw bytes. A download of unknown size counts as a small file."""
        if self.span:
            return self.span.stop - self.span.start
        return sum(SMALL_FILE_BYTES if file.size is None else file.size for file in self.files) / self.share[1]

    @property
    def can_be_shared(self) -> bool:
        """Whether most of the piece's bytes are in sidecar files, which a job reads only for its own records."""
        return len(self.files) == 1 and self.files[0].has_sidecars


def list_pieces(files: Sequence[RawInput], named: Container[str] = ()) -> list[Piece]:
    """Returns a split's pieces in order, none of them shared. `named` has the files that the config names itself."""
    wholes, pieces, seen = [Piece("", group, "") for group in _group_files(files)], [], Counter[str]()
    # A split of one file has its records' positions as keys. Files in folders always get a prefix, so that what else is
    # in the folder never changes their shards.
    alone = (whole for whole in wholes if len(whole.files) == 1 and whole.files[0].name in named)
    largest = max(alone, key=lambda whole: whole.size, default=None)
    for whole in wholes:
        first = whole.files[0]
        name = digest_value(first.spans[0].digest if first.spans else [file.sha256 for file in whole.files])[:8]
        seen[name] += 1
        name += f"x{seen[name]}" if seen[name] > 1 else ""
        whole = whole._replace(name=name, key_prefix="" if whole is largest else f"{name}-")
        pieces += [whole._replace(name=f"{name}-{span.first_line}", span=span) for span in first.spans] or [whole]
    return pieces


def deal_pieces(pieces: Sequence[Piece], num_parts: int, may_share: bool) -> list[list[Piece]]:
    """Returns the pieces of each part: consecutive ones, of about equal size in all."""
    part_size, shared = max(sum(piece.size for piece in pieces), 1) / num_parts, list[Piece]()
    for piece in pieces:
        count = round(piece.size / part_size) if may_share and piece.can_be_shared else 1
        shares = (piece._replace(name=f"{piece.name}-{k}of{count}", share=(k, count)) for k in range(count))
        shared += shares if count > 1 else [piece]
    parts: list[list[Piece]] = [[] for _ in range(num_parts)]
    for piece, end in zip(shared, accumulate(piece.size for piece in shared), strict=True):
        parts[min(int((end - piece.size / 2) / part_size), num_parts - 1)].append(piece)
    return parts


def _group_files(files: Sequence[RawInput]) -> Iterator[tuple[RawInput, ...]]:
    """Joins small files. Each one's own content decides whether it ends a group, so a new file changes one group."""
    units = list(_keep_pairs_together(files))
    sizes = [Piece("", unit, "").size for unit in units]
    joins, group = sum(size < SMALL_FILE_BYTES for size in sizes) > MAX_SMALL_FILES, list[RawInput]()
    for unit, size in zip(units, sizes, strict=True):
        first = unit[0]
        is_alone = not joins or size >= SMALL_FILE_BYTES or bool(first.spans)
        if is_alone and group:
            yield tuple(group)
            group = []
        group += unit
        if is_alone or derive_seed(first.sha256) % SMALL_FILE_BYTES < size:
            yield tuple(group)
            group = []
    if group:
        yield tuple(group)


def _keep_pairs_together(files: Sequence[RawInput]) -> Iterator[tuple[RawInput, ...]]:
    """Yields each file alone, but those like `a.ann` and `a.txt` together with whatever sorts between them.

    One of such a pair may be read along with the other. `part.000` and `part.001` are no pair.
    """
    paths = (PurePath(file.name) for file in files)
    stems = [
        path.with_suffix("") if path.suffix[1:].isalpha() and not file.is_download else index
        for index, (file, path) in enumerate(zip(files, paths, strict=True))
    ]
    last_by_stem, start = {stem: index for index, stem in enumerate(stems)}, 0
    for index, last in enumerate(accumulate((last_by_stem[stem] for stem in stems), max)):
        if index == last:
            unit, start = tuple(files[start : index + 1]), index + 1
            yield from zip(unit) if any(file.spans for file in unit) else [unit]
