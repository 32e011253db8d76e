"""Defines the helpers for Arrow arrays of strings that the readers and the shards share."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json

from workflow_lib.core.arrays import Array

STRING = pa.large_string()
"""The type of every array of strings. Arrow's usual one holds only 2 GB, and a shard may hold more."""


def get_bytes(strings: pa.Array) -> Array:
    """Returns the bytes of all the strings, end to end, without copying them."""
    _, bounds, data = strings.buffers()
    start, stop = np.frombuffer(bounds, np.int64)[[strings.offset, strings.offset + len(strings)]]
    return np.frombuffer(data or b"", np.uint8)[start:stop]


def join_strings(*parts: pa.Array | str) -> pa.Array:
    """Concatenates the parts row by row. A row is null if one of its parts is."""
    return pc.binary_join_element_wise(*(pa.scalar(p, STRING) if isinstance(p, str) else p for p in (*parts, "")))


def parse_json_objects(strings: pa.Array, schema: pa.Schema, allows_others: bool) -> pa.RecordBatch:
    """Returns a row with the schema's fields for each string. Raises ValueError unless each is one such JSON object.

    `allows_others` says whether an object may have further fields, which are not read.
    """
    # Arrow reads on across line ends. Nothing can continue from a `}` to a `{`, so the count then shows any extra one.
    if pc.and_(pc.starts_with(strings, "{"), pc.ends_with(strings, "}")).true_count < len(strings):
        raise ValueError("a string is not a whole object")
    data = pa.py_buffer(get_bytes(join_strings(strings, "\n")))
    reading = json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parsing = json.ParseOptions(schema, unexpected_field_behavior="ignore" if allows_others else "error")
    table = json.read_json(pa.BufferReader(data), reading, parsing)
    table.validate(full=True)  # the parser lets half of a surrogate pair through
    if len(table) != len(strings):
        raise ValueError("a string holds several objects")
    return table.combine_chunks().to_batches()[0]
