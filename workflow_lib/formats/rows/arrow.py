"""The files of a Hugging Face dataset, saved or from the hub. Their schema holds the names of `ClassLabel` tags."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow
from pyarrow import parquet

from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows.reader import RowReader
from workflow_lib.formats.text import UnreadableFile

ROWS_AT_ONCE = 1000


class ArrowReader(RowReader):
    """A record's line is its row, counted from 1."""

    def rows(self) -> Iterator[Entry[Any]]:
        try:
            with self.path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
                file.seek(0)
                if is_parquet:
                    table = parquet.ParquetFile(file)
                    schema, batches = table.schema_arrow, table.iter_batches(ROWS_AT_ONCE)
                else:
                    batches = pyarrow.ipc.open_stream(file)
                    schema = batches.schema
                self.class_labels = _class_labels(schema)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from (Entry(number, row) for number, row in enumerate(rows, start=1))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UnreadableFile(
                self.name,
                f"is not a whole Arrow or Parquet file ({str(error).strip()[:200]}). "
                "Name a split's folder from `save_to_disk`, or its Parquet files.",
            ) from None


def _class_labels(schema: Any) -> dict[str, list[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    items = {
        name: listed[0] if isinstance(listed, list) else listed.get("feature") for name, listed in features.items()
    }
    return {
        name: item["names"]
        for name, item in items.items()
        if isinstance(item, dict) and item.get("_type") == "ClassLabel"
    }
