"""Streams rows from Parquet files and from the Arrow files of a saved Hugging Face dataset."""

import json
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import parquet

from workflow_lib.core import limits
from workflow_lib.core.arrays import Array
from workflow_lib.formats.base import Entry, TextColumns
from workflow_lib.sources.spans import Span
from workflow_lib.sources.text import UnreadableFileError

ColumnReader = Callable[[Array, pyarrow.RecordBatch], TextColumns | None]
"""Takes the numbers of some rows and the rows, and returns their texts, or None to have them one by one."""


def read_arrow_rows(
    path: Path,
    name: str,
    class_labels: dict[str, list[str]],
    batch_size: int = 1000,
    span: Span | None = None,
    read_columns: ColumnReader | None = None,
) -> Iterator[Entry[Any]]:
    """Yields each row as a dict. An entry's `line` is its row number, from 1.

    Before the first row, the class names of each `ClassLabel` field are added to `class_labels`.
    `name` is the file's name in messages. At most `batch_size` rows are converted at a time. With `span`, only the
    row groups of that run of rows are read. `read_columns` is offered each batch first, and may take it whole.
    """
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
            file.seek(0)
            if is_parquet:
                table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
                groups = _list_row_groups(table, span) if span else None
                schema = table.schema_arrow
                batches = table.iter_batches(_limit_batch_size(table, name, batch_size), groups)
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            metadata = limits.parse_json((schema.metadata or {}).get(b"huggingface", "{}"))
            features = metadata.get("info", {}).get("features", {})
            class_labels.update(_get_class_labels(features))
            json_fields = [field for field, feature in features.items() if '"_type": "Json"' in json.dumps(feature)]
            slices = (batch.slice(start, batch_size) for batch in batches for start in range(0, len(batch), batch_size))
            first = span.first_line if span else 1
            for rows in slices:
                lines, first = np.arange(len(rows)) + first, first + len(rows)
                if read_columns and not json_fields and (columns := read_columns(lines, rows)):
                    yield Entry(int(lines[0]), columns)
                    continue
                for number, row in zip(lines.tolist(), rows.to_pylist(), strict=True):
                    decoded = {field: _decode_json_features(row.get(field), features[field]) for field in json_fields}
                    yield Entry(number, row | decoded)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        message = f"is not a whole Arrow or Parquet file ({str(error).strip()[:200]})."
        raise UnreadableFileError(name, f"{message} Copy it again, or name a folder from `save_to_disk`.") from None


def _list_row_groups(table: Any, span: Span) -> list[int]:
    starts = accumulate(
        (table.metadata.row_group(index).num_rows for index in range(table.num_row_groups - 1)), initial=1
    )
    return [index for index, start in enumerate(starts) if 0 <= start - span.first_line < span.num_lines]


def _limit_batch_size(table: Any, name: str, batch_size: int) -> int:
    """Lowers the batch size so that a batch stays within the media limit, by the sizes that the file declares."""
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    if row_bytes > limits.MAX_MEDIA_BYTES:
        raise UnreadableFileError(name, f"has rows of more than {limits.MAX_MEDIA_BYTES:,} bytes each. Split the rows.")
    return min(batch_size, int(limits.MAX_MEDIA_BYTES // max(row_bytes, 1)))


def _get_class_labels(features: dict[str, Any]) -> dict[str, list[str]]:
    items = {name: _get_item_feature(feature) or feature for name, feature in features.items()}
    return {name: item["names"] for name, item in items.items() if item.get("_type") == "ClassLabel"}


def _get_item_feature(feature: Any) -> Any:
    """Returns the feature of a list's items, or None if `feature` is not a list."""
    return feature[0] if isinstance(feature, list) else feature.get("feature")


def _decode_json_features(value: Any, feature: Any) -> Any:
    """Decodes the JSON text in which `datasets` stores mixed values, such as messages with and without tool calls."""
    if isinstance(value, list):
        return [_decode_json_features(item, _get_item_feature(feature) or {}) for item in value]
    if isinstance(value, dict):
        return {key: _decode_json_features(item, feature.get(key, {})) for key, item in value.items()}
    return limits.parse_json(value) if isinstance(value, str) and feature.get("_type") == "Json" else value
