"""Finds records that are near copies of each other, and held-out texts that are inside training documents.

The similarity of two texts is the share of their word trigrams that they have in common (Dice's coefficient), as their
MinHash signatures estimate it. Only texts that agree in a whole band of their signatures are compared (LSH).
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from workflow_lib.core.arrays import Array, iter_slices
from workflow_lib.core.files import make_partial_path
from workflow_lib.core.settings import FrozenModel
from workflow_lib.shards.joins import SplitDatabase, select_first_matches
from workflow_lib.shards.sketches import NUM_HASHES, PASSAGE_DTYPE, SIGNATURE_DTYPE

MIN_CANDIDATE_CHANCE = 0.95
"""A pair that is exactly as similar as the threshold shares a band with at least this probability."""
MAX_PASSAGE_HOLDERS = 100
"""A passage that more held-out records than this have is boilerplate, and shows no leak."""
MAX_LISTED_PAIRS = 20
"""The report lists this many pairs of each kind and pair of splits."""
_READ_BYTES = 32_000_000
_HASH_COLUMNS = [f"h{index}" for index in range(NUM_HASHES)]

PairKind = Literal["duplicate", "leak", "contained"]


class NearCopy(FrozenModel):
    """Names a record, and an earlier or training record that it nearly copies or is contained in."""

    kind: PairKind
    similarity: float
    """For `contained`, the share of the record's passages that the other has."""
    source: str
    other_source: str


class NearCopyFinder:
    """Adds the splits' sketches to a `SplitDatabase`. Each `pair_` method fills that database's table `pairs`."""

    def __init__(self, database: SplitDatabase, similarity: float) -> None:
        self._database, self._execute, self._similarity = database, database.connection.execute, similarity
        self.listed: list[NearCopy] = []
        """The first pairs of each search."""
        side = "{0}split VARCHAR, {0}record BIGINT, {0}file VARCHAR, {0}line BIGINT"
        self._execute(
            f"CREATE TABLE near (kind VARCHAR, similarity DOUBLE, {side.format('')}, {side.format('other_')})"
        )
        for name in database.splits:
            self._load(name)

    def _load(self, split: str) -> None:
        database = self._database
        sketches = [(files, offsets.record) for _, files, offsets in database.splits[split].hashes if files]
        signatures, passages = database.get_table(split, "signatures"), database.get_table(split, "passages")
        hashes = ", ".join(f"{column} USMALLINT" for column in _HASH_COLUMNS)
        self._execute(f"CREATE TABLE {signatures} (number BIGINT, of_input BOOLEAN, of_content BOOLEAN, {hashes})")
        for rows in _read_rows(((files.signatures, offset) for files, offset in sketches), SIGNATURE_DTYPE):
            keys = {name: rows[name] for name in ("number", "of_input", "of_content")}
            database.insert(signatures, keys | dict(zip(_HASH_COLUMNS, rows["hashes"].T, strict=True)))
        self._execute(f"CREATE TABLE {passages} (number BIGINT, hash UBIGINT)")
        for rows in _read_rows(((files.passages, offset) for files, offset in sketches), PASSAGE_DTYPE):
            database.insert(passages, {"number": rows["number"], "hash": rows["hash"]})

    def pair_similar(self, split: str, other: str) -> None:
        """Pairs records of `split` with similar ones of `other`, leaving out exact copies.

        Within one split, whole contents are compared, and a record's original is an earlier record. Between splits,
        inputs are compared, and every record of either side that has a near copy is in a pair.
        """
        text, table = "content" if split == other else "input", self._database.get_table
        width = choose_band_width(self._similarity)
        bands = (", ".join(_HASH_COLUMNS[start : start + width]) for start in range(0, NUM_HASHES - width + 1, width))
        keys = ", ".join(f"hash({index}, {columns})" for index, columns in enumerate(bands))
        for name in {split, other}:
            query = f"SELECT number, unnest([{keys}]) AS band FROM {table(name, 'signatures')} WHERE of_{text}"
            self._execute(f"CREATE TABLE IF NOT EXISTS {table(name, f'{text}_bands')} AS {query}")
        # A record is compared with only the first of each band's records, so a million copies make a million pairs.
        ours, theirs = table(split, f"{text}_bands"), table(other, f"{text}_bands")
        candidates = f"SELECT DISTINCT * FROM ({select_first_matches(ours, theirs, 'band')})"
        if split != other:
            candidates += f" UNION SELECT original, number FROM ({select_first_matches(theirs, ours, 'band')})"
        self._execute(f"CREATE OR REPLACE TABLE candidates AS {candidates}")
        agreeing = " + ".join(f"(a.{column} = b.{column})::INTEGER" for column in _HASH_COLUMNS)
        estimates = f"""
            SELECT c.number, c.original, ({agreeing}) / {NUM_HASHES} AS jaccard FROM candidates c
            JOIN {table(split, "signatures")} a ON a.number = c.number AND a.of_{text}
            JOIN {table(other, "signatures")} b ON b.number = c.original AND b.of_{text}"""
        self._execute(f"CREATE OR REPLACE TABLE candidates AS {estimates}")
        query = "SELECT number, original, 2 * jaccard / (1 + jaccard) AS similarity FROM candidates"
        self._keep_pairs("duplicate" if split == other else "leak", split, other, query)

    def pair_contained(self, split: str, other: str) -> None:
        """Pairs records of `split` with the records of `other` that have most of their passages.

        It leaves out the pairs that `pair_similar` found last, so call that first.
        """
        table = self._database.get_table
        query = f"""
            WITH passages AS (
                SELECT *, count(*) OVER (PARTITION BY number) AS total FROM (
                    FROM {table(split, "passages")} QUALIFY count(*) OVER (PARTITION BY hash) <= {MAX_PASSAGE_HOLDERS}
                )
            ), shares AS (
                SELECT a.number, b.number AS original, count(*) / any_value(total) AS similarity
                FROM passages a JOIN {table(other, "passages")} b USING (hash) GROUP BY a.number, b.number
            )
            FROM shares ANTI JOIN pairs USING (number, original)"""
        self._keep_pairs("contained", split, other, query)

    def _keep_pairs(self, kind: PairKind, split: str, other: str, query: str) -> None:
        """Makes those of a query's pairs the current ones that are similar enough, but not equal."""
        database, column = self._database, "content_hash" if kind == "duplicate" else "input_hash"
        self._execute(f"""
            CREATE OR REPLACE TABLE pairs AS
            SELECT p.*, a.file, a.line, b.file AS other_file, b.line AS other_line FROM ({query}) p
            JOIN {database.get_table(split)} a ON a.number = p.number
            JOIN {database.get_table(other)} b ON b.number = p.original
            WHERE similarity >= {self._similarity!r} AND a.{column} <> b.{column}""")
        ours, theirs = database.splits[split], database.splits[other]
        self._execute(
            "INSERT INTO near SELECT ?, similarity, ?, number, (?::VARCHAR[])[file + 1], line,"
            " ?, original, (?::VARCHAR[])[other_file + 1], other_line FROM pairs ORDER BY number, original",
            [kind, split, list(ours.files), other, list(theirs.files)],
        )
        first = self._execute(f"FROM pairs ORDER BY number, original LIMIT {MAX_LISTED_PAIRS}").fetchall()
        for _, _, similarity, file, line, *original in first:
            places = {"source": ours.location(file, line), "other_source": theirs.location(*original)}
            self.listed.append(NearCopy(kind=kind, similarity=round(similarity, 2), **places))

    def write(self, path: Path) -> None:
        """Writes all the pairs that were found as Parquet."""
        self._database.connection.table("near").write_parquet(str((partial := make_partial_path(path)).absolute()))
        partial.replace(path)


def choose_band_width(similarity: float) -> int:
    """Returns the most hashes that a band may have. Wider bands make fewer candidates, and miss more pairs."""
    jaccard = similarity / (2 - similarity)
    widths = range(1, NUM_HASHES + 1)
    return max(width for width in widths if 1 - (1 - jaccard**width) ** (NUM_HASHES // width) >= MIN_CANDIDATE_CHANCE)


def _read_rows(files: Iterable[tuple[Path, int]], dtype: np.dtype) -> Iterator[Array]:
    """`files` has each path with the offset to add to its records' numbers."""
    for path, offset in files:
        for span in iter_slices(path.stat().st_size // dtype.itemsize, _READ_BYTES // dtype.itemsize):
            rows = np.fromfile(path, dtype, span.stop - span.start, offset=span.start * dtype.itemsize)
            rows["number"] += offset
            yield rows
