"""Joins the hashes of a dataset's records in DuckDB, which spills to disk, to find duplicates and leaks.

A fingerprint has hashes of a record's input, its whole content and its group. A record's number is its position in its
split. Each `pair_` method fills the table `pairs`, with a record's `number` and that of the `original` that it copies.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.stats import FINGERPRINT_COLUMNS, SplitStats

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MEMORY_LIMIT = "1GB"

HashColumn = Literal["input_hash", "content_hash", "group_hash"]


class PairSummary(NamedTuple):
    """Says how many records are in some pairs, and where the first of them and its original are."""

    num_records: int
    location: str
    original_location: str


class SplitDatabase:
    """Holds a table of fingerprints for each split, and collects the training records that are to be dropped."""

    def __init__(self, connection: "DuckDBPyConnection", splits: Mapping[str, SplitStats]) -> None:
        self.connection, self.splits = connection, splits
        connection.execute("CREATE TABLE dropped (number BIGINT)")
        for name, split in splits.items():
            table = self.get_table(name)
            connection.execute(f"CREATE TABLE {table} ({', '.join(f'{c} BIGINT' for c in FINGERPRINT_COLUMNS)})")
            for rows in chain.from_iterable(hashes.iter_fingerprints() for hashes in split.hashes):
                self.insert(table, dict(zip(FINGERPRINT_COLUMNS, rows.T, strict=True)))

    def get_table(self, split: str, kind: str = "records") -> str:
        """Returns the name of one of a split's tables. The split's own name never enters a query."""
        return f"{kind}_{list(self.splits).index(split)}"

    def insert(self, table: str, columns: Mapping[str, Array]) -> None:
        """Appends rows to a table."""
        self.connection.register("new_rows", {name: np.ascontiguousarray(values) for name, values in columns.items()})
        self.connection.execute(f"INSERT INTO {table} FROM new_rows").unregister("new_rows")

    def fetch_row(self, query: str, *parameters: object) -> tuple[Any, ...]:
        """Returns the first row of a query's result."""
        return self.connection.execute(query, parameters).fetchall()[0]

    def pair_equal(self, split: str, other: str, column: HashColumn) -> None:
        """Pairs each record of `split` with the first of `other` that has the same hash, unless that is itself."""
        query = select_first_matches(self.get_table(split), self.get_table(other), column)
        self.connection.execute(f"CREATE OR REPLACE TABLE pairs AS {query}")

    def summarize_pairs(self, split: str, other: str) -> PairSummary | None:
        """Describes the current pairs, or returns None if there are none."""
        count, first = self.fetch_row("SELECT count(DISTINCT number), min((number, original)) FROM pairs")
        return PairSummary(count, self.locate(split, first[0]), self.locate(other, first[1])) if count else None

    def drop_pairs(self, column: Literal["number", "original"] = "number") -> None:
        """Marks one side of the current pairs, which must be in the train split, as left out of training."""
        self.connection.execute(f"INSERT INTO dropped SELECT DISTINCT {column} FROM pairs")

    def count_dropped(self) -> int:
        """Returns how many training records are left out."""
        return int(self.fetch_row("SELECT count(DISTINCT number) FROM dropped")[0])

    def list_dropped(self) -> Array:
        """Returns the sorted numbers of the training records that are left out."""
        columns = self.connection.execute("SELECT DISTINCT number FROM dropped ORDER BY number").fetchnumpy()
        return np.asarray(columns["number"])

    def locate(self, split: str, number: int) -> str:
        """Formats a record's location for a message."""
        file, line = self.fetch_row(f"SELECT file, line FROM {self.get_table(split)} WHERE number = {number:d}")
        return self.splits[split].location(file, line)


def select_first_matches(table: str, other: str, column: str) -> str:
    """Returns the SQL that pairs each row of `table` with the first of `other` that has its hash. 0 matches nothing."""
    firsts = f"SELECT {column}, min(number) AS original FROM {other}"
    if table == other:
        firsts += f" WHERE {column} <> 0 GROUP BY ALL HAVING count(*) > 1"
        return f"SELECT number, original FROM {table} JOIN ({firsts}) USING ({column}) WHERE number > original"
    firsts += f" SEMI JOIN (SELECT {column} FROM {table} WHERE {column} <> 0) USING ({column}) GROUP BY ALL"
    return f"SELECT number, original FROM {table} JOIN ({firsts}) USING ({column})"


@contextmanager
def open_split_database(splits: Mapping[str, SplitStats], spill_dir: Path | None = None) -> Iterator[SplitDatabase]:
    """Loads the splits' fingerprints. What exceeds `MEMORY_LIMIT` goes to `spill_dir`, or to the temporary folder."""
    import duckdb  # here, since the workflow's controller imports this module and runs no query

    with tempfile.TemporaryDirectory(".partial", ".joins.", spill_dir) as folder:
        config: dict[str, Any] = {"threads": 1, "memory_limit": MEMORY_LIMIT, "temp_directory": folder}
        try:
            with duckdb.connect(config=config | {"autoinstall_known_extensions": False}) as connection:
                yield SplitDatabase(connection, splits)
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            problem = f"The search for duplicates and leaks failed: {str(error).splitlines()[0]}"
            raise ShardlineError(f"{problem}\nIf {Path(folder).parent} is full, free space and rerun.") from None
