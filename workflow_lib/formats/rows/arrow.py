"""Parquet files, and those of a saved Hugging Face dataset. Their schema holds the names of `ClassLabel` fields."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from workflow_lib.core import limits
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.base import Entry
from workflow_lib.sources.text import UnreadableFileError


def read_arrow_rows(
    path: Path, name: str, class_labels: dict[str, list[str]], batch_size: int = 1000
) -> Iterator[Entry[Any]]:
    """A record's line is its row, counted from 1. Fills `class_labels` before it gives the first."""
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
            file.seek(0)
            if is_parquet:
                table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
                schema, batches = table.schema_arrow, table.iter_batches(_limit_batch_size(table, name, batch_size))
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            features = parse_json((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            class_labels.update(_get_class_labels(features))
            encoded = {field for field, feature in features.items() if _has_json_feature(feature)}
            rows = (
                row
                for batch in batches
                for start in range(0, len(batch), batch_size)
                for row in batch.slice(start, batch_size).to_pylist()
            )
            for number, row in enumerate(rows, start=1):
                yield Entry(
                    number, row | {field: _decode_json_features(row.get(field), features[field]) for field in encoded}
                )
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UnreadableFileError(
            name,
            f"is not a whole Arrow or Parquet file ({str(error).strip()[:200]}). "
            "Name a split's folder from `save_to_disk`, or its Parquet files.",
        ) from None


def _limit_batch_size(table: Any, name: str, at_once: int) -> int:
    """By the unpacked sizes that the file declares."""
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    heaviest = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    if heaviest > limits.MAX_MEDIA_BYTES:
        raise UnreadableFileError(name, f"has rows of more than {limits.MAX_MEDIA_BYTES:,} bytes each. Cut them up.")
    return min(at_once, int(limits.MAX_MEDIA_BYTES // max(heaviest, 1)))


def _get_class_labels(features: dict[str, Any]) -> dict[str, list[str]]:
    items = {name: _get_item_feature(feature) or feature for name, feature in features.items()}
    return {name: item["names"] for name, item in items.items() if item.get("_type") == "ClassLabel"}


def _get_item_feature(feature: Any) -> Any:
    """What a list holds, or None for anything else."""
    return feature[0] if isinstance(feature, list) else feature.get("feature")


def _has_json_feature(feature: Any) -> bool:
    return '"_type": "Json"' in json.dumps(feature)


def _decode_json_features(value: Any, feature: Any) -> Any:
    """`datasets` stores values of mixed shape, such as messages with and without tool calls, as JSON text."""
    if isinstance(value, list):
        return [_decode_json_features(item, _get_item_feature(feature) or {}) for item in value]
    if isinstance(value, dict):
        return {key: _decode_json_features(item, feature.get(key, {})) for key, item in value.items()}
    return parse_json(value) if isinstance(value, str) and feature.get("_type") == "Json" else value
