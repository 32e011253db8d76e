"""Holds many records of plain text as columns, so that a large corpus needs no `Record` for each of its documents."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import PlainText
from workflow_lib.core.records import Record

if TYPE_CHECKING:
    import pyarrow


@dataclass(frozen=True, eq=False)
class TextBatch(Sequence[Record[PlainText]]):
    """A sequence of records in Arrow arrays, which builds a `Record` only when one is asked for."""

    origins: Array
    """A row for each record, with its `index`, `file_index` and `line`."""
    texts: "pyarrow.Array"
    documents: "pyarrow.Array"
    """Each record's `document`, or null. No record of a batch has a `group` or an `item`."""

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return TextBatch(self.origins[row], self.texts[row], self.documents[row])
        index, file, line = self.origins[row].tolist()
        return Record(index, file, line, PlainText(self.texts[row].as_py()), self.documents[row].as_py())

    def __iter__(self) -> Iterator[Record[PlainText]]:
        contents = map(PlainText, self.texts.to_pylist())
        return map(Record, *self.origins.T.tolist(), contents, self.documents.to_pylist())


RecordStream = Iterable[Record | TextBatch]
"""Records in their order, of which some may come in batches."""


def unbatch(stream: RecordStream) -> Iterator[Record]:
    """Yields the stream's records one by one."""
    for each in stream:
        yield from each if isinstance(each, TextBatch) else [each]


def get_origins(records: Sequence[Record]) -> Array:
    """Returns a row for each record, with its `index`, `file_index` and `line`."""
    if isinstance(records, TextBatch):
        return records.origins
    return np.array([(record.index, record.file_index, record.line) for record in records], np.int64).reshape(-1, 3)


def list_input_keys(records: Sequence[Record]) -> list[str]:
    """Returns each record's `input_key`, which for plain text is the text."""
    return records.texts.to_pylist() if isinstance(records, TextBatch) else [each.content.input_key for each in records]


def filter_records(records: Sequence[Record], is_kept: Array) -> Sequence[Record]:
    """Returns the records for which the mask is true."""
    if is_kept.all():
        return records
    if isinstance(records, TextBatch):
        return TextBatch(records.origins[is_kept], records.texts.filter(is_kept), records.documents.filter(is_kept))
    return [records[row] for row in np.flatnonzero(is_kept).tolist()]
