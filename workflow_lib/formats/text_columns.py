"""Reads many lines or rows of plain text at once, into Arrow arrays.

Only what is regular is read here. For a batch with anything else, such as a line that is not JSON, each function
returns None. The reader then parses that batch row by row, which gives the same records and names each fault.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from workflow_lib.core import limits
from workflow_lib.core.arrays import Array
from workflow_lib.core.arrow import STRING, parse_json_objects
from workflow_lib.formats.base import EMPTY_RECORD, Entry, TextColumns, TextFields
from workflow_lib.formats.rows.schema import WARNING_KEY


def read_text_lines(first_line: int, lines: list[str]) -> TextColumns:
    """Returns each line that is not blank as a text."""
    texts = pa.array(lines, STRING)
    return _drop_blank(np.arange(len(lines)) + first_line, texts, pa.nulls(len(lines), STRING))


def read_json_texts(first_line: int, lines: list[str], fields: TextFields, counts: Counter[str]) -> TextColumns | None:
    """Returns the texts of JSON Lines. Records with a blank text are left out, and added to `counts`."""
    objects = pc.ascii_trim(pa.array(lines, STRING), " \t")
    numbers = np.flatnonzero(pc.binary_length(objects).to_numpy())
    types = {fields.text: STRING} | {
        name: pa.int64() if fields.has_integer_ids else STRING for name in fields.names[1:]
    }
    brackets = pc.add(pc.count_substring(objects, "["), pc.count_substring(objects, "{")).to_numpy()
    try:
        rows = parse_json_objects(objects.take(numbers), pa.schema(types), allows_others=True)
        for row in np.flatnonzero(brackets > limits.MAX_NESTING_DEPTH):  # Arrow has no limit on the depth
            limits.parse_json(lines[row])
    except ValueError:
        return None
    return read_table_texts(numbers + first_line, rows, fields, counts)


def read_row_texts(entries: Sequence[Entry[Any]], fields: TextFields, counts: Counter[str]) -> TextColumns | None:
    """Returns the texts of decoded rows. Records with a blank text are left out, and added to `counts`."""
    rows = [entry.raw for entry in entries]
    if not all(isinstance(row, dict) and WARNING_KEY not in row for row in rows):
        return None
    try:
        table = pa.record_batch({name: [row.get(name) for row in rows] for name in fields.names})
    except (pa.ArrowException, UnicodeEncodeError, OverflowError):  # mixed types, a lone surrogate or a huge integer
        return None
    return read_table_texts(np.array([entry.line for entry in entries]), table, fields, counts)


def read_table_texts(
    lines: Array, rows: pa.RecordBatch, fields: TextFields, counts: Counter[str]
) -> TextColumns | None:
    """Returns the texts of a table's rows. Records with a blank text are left out, and added to `counts`."""
    try:
        rows.validate(full=True)  # a Parquet file's strings need not be UTF-8
        columns = [rows[name] for name in fields.names]
    except (pa.ArrowInvalid, KeyError):  # the second is for two columns of one name
        return None
    is_usual = (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer)
    if any(column.null_count or not any(check(column.type) for check in is_usual) for column in columns):
        return None
    texts, *ids = (column.cast(STRING) for column in columns)
    if pc.max(pc.binary_length(texts)).as_py() > limits.MAX_RECORD_CHARS:
        return None
    documents = pc.utf8_trim_whitespace(ids[0]) if ids else pa.nulls(len(rows), STRING)
    result = _drop_blank(lines, texts, pc.if_else(pc.equal(documents, ""), None, documents))
    if num_blank := len(rows) - len(result.lines):
        counts[EMPTY_RECORD] += num_blank
    return result


def _drop_blank(lines: Array, texts: pa.Array, documents: pa.Array) -> TextColumns:
    is_kept = pc.invert(pc.or_(pc.utf8_is_space(texts), pc.equal(texts, "")))
    return TextColumns(lines[is_kept.to_numpy(zero_copy_only=False)], texts.filter(is_kept), documents.filter(is_kept))
