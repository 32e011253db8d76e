"""Stores a model's answers as Parquet files, whose columns have the same types whatever their rows hold."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from workflow_lib.core.files import atomic_file
from workflow_lib.scoring.calibration import PlattScaling, calibrate_answer

_CONFIDENCES = dict.fromkeys(("confidence", "raw_confidence"), pa.float64())
_ENTITY = pa.struct({"label": pa.string(), "start": pa.int64(), "end": pa.int64(), "text": pa.string(), **_CONFIDENCES})
_COLUMN_TYPES = {"line": pa.int64(), "entities": pa.list_(_ENTITY), **_CONFIDENCES}
"""Any other column holds text, and a value that is no text is stored as JSON."""
_COUNTS_KEY = b"shardline_counts"


def write_answers(path: Path, rows: list[dict[str, Any]], counts: Counter[str], scaling: PlattScaling | None) -> None:
    """Writes the rows with calibrated confidences. `counts` says how often a text was altered to fit the model."""
    for row in rows:
        calibrate_answer(row, scaling)
    names = dict.fromkeys(name for row in rows for name in row)
    if "message" in names or "error" in names:  # a chat model's reply has one of the two
        names = dict.fromkeys([*(name for name in names if name not in ("message", "error")), "message", "error"])
    columns = {name: _build_column(name, [row.get(name) for row in rows]) for name in names}
    with atomic_file(path) as file:
        parquet.write_table(pa.table(columns, metadata={_COUNTS_KEY: json.dumps(counts)}), file, compression="zstd")


def _build_column(name: str, values: list[Any]) -> pa.Array:
    if name in _COLUMN_TYPES:
        return pa.array(values, _COLUMN_TYPES[name])
    texts = [each if isinstance(each, str | None) else json.dumps(each, ensure_ascii=False) for each in values]
    return pa.array(texts, pa.string())


def read_counts(path: Path) -> Counter[str]:
    """Returns the `counts` that a file was written with."""
    return Counter(json.loads(parquet.read_schema(path).metadata[_COUNTS_KEY]))


def is_readable(path: Path) -> bool:
    """Returns whether a file still ends in its Parquet footer."""
    try:
        read_counts(path)
    except (pa.ArrowException, OSError):
        return False
    return True


def recalibrate(source: Path, target: Path, scaling: PlattScaling | None) -> None:
    """Writes a file's answers again, with another calibration."""
    write_answers(target, parquet.read_table(source).to_pylist(), read_counts(source), scaling)
