"""Limits the size of inputs. One record at a limit gets through every CPU stage under a `ulimit -v` of 4 GB."""

import json
from typing import Any

MAX_RECORD_CHARS = 4_000_000
"""The most characters in a line, or in a record of several lines. A tokenizer needs up to 650 bytes for each."""
MAX_ANNOTATED_CHARS = 1_000_000
"""The most characters of text in a record that is not plain text, since its words or turns are separate objects."""
MAX_RECORD_LINES = 1_000_000
"""The most lines of a raw file that one record may span."""
MAX_NESTING_DEPTH = 100
"""The most levels of lists and dicts in a JSON or YAML value."""
MAX_MEDIA_BYTES = 200_000_000
"""The most bytes in one image file, unpacked graph, member of a tar, or row of a Parquet or Arrow table."""
MAX_IMAGE_PIXELS = 64_000_000
"""The largest width times height of one image."""
MAX_COMPRESSION_RATIO = 1000
"""The highest ratio of decompressed to compressed bytes. The first `RATIO_EXEMPT_BYTES` of output do not count."""
RATIO_EXEMPT_BYTES = 4_000_000
"""The decompressed bytes that a file may yield on top of what `MAX_COMPRESSION_RATIO` allows."""
MAX_ARCHIVE_BYTES = 10_000_000_000
"""The most bytes that a zip or tar archive may unpack to. Every job that reads an archive unpacks all of it."""
MAX_ARCHIVE_MEMBERS = 200_000
"""The most files and folders in an archive."""
MAX_CONFIG_BYTES = 10_000_000
"""The largest size of one YAML config file."""
MAX_CONFIG_VALUES = 200_000
"""The most values in a config file, with every YAML alias expanded."""


class NestingTooDeepError(ValueError):
    """Reports a value whose lists and dicts are nested deeper than `MAX_NESTING_DEPTH`."""

    def __init__(self) -> None:
        super().__init__(f"nested more than {MAX_NESTING_DEPTH} levels deep")


def parse_json(text: str | bytes) -> Any:
    """Parses JSON, and raises only ValueError. A value too deep for later recursive code to walk is refused."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise NestingTooDeepError from None
    may_be_deep = isinstance(text, bytes) or text.count("[") + text.count("{") > MAX_NESTING_DEPTH
    return check_nesting_depth(value) if may_be_deep else value


def check_nesting_depth(value: Any) -> Any:
    """Returns `value` unchanged, or raises `NestingTooDeepError` if it is nested too deeply."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, dict | list | tuple)]):
            return value
        level = [item for parent in containers for item in (parent.values() if isinstance(parent, dict) else parent)]
    raise NestingTooDeepError
