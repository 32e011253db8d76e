"""Finds a table's header as people leave it: under a title, with empty rows and columns, and perhaps repeated."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from workflow_lib.core.formatting import format_count
from workflow_lib.formats.base import EMPTY_RECORD, Entry
from workflow_lib.formats.rows import TableSettings
from workflow_lib.formats.rows.entity_fields import ALIASES
from workflow_lib.formats.rows.schema import FIELD_ALIASES, BadRow
from workflow_lib.formats.rows.word_rows import SENTENCE_COLUMNS, WORD_COLUMNS
from workflow_lib.sources.text import UnreadableFileError

MAX_DETECTION_LINES = 30
"""How many of a file's first lines are searched for the header."""
KNOWN_COLUMNS = {*chain(*FIELD_ALIASES.values(), *ALIASES.values()), *SENTENCE_COLUMNS, *WORD_COLUMNS} - {
    "sent",
    "data",
}
"""The usual names of columns, but for two that are commoner as words."""


def find_header(
    readings: Mapping[str, Sequence[list[str]]], name: str, settings: TableSettings, counts: Counter[str]
) -> tuple[str, list[str], int]:
    """Returns the delimiter, the column names, and the header's line number, which is 0 if `columns` is set.

    `readings` has the cells of the first lines under each delimiter. The header is the row with the most known names.
    """
    if columns := settings.columns:
        delimiter = max(readings, key=lambda key: sum(len(cells) == len(columns) for cells in readings[key]))
        return delimiter, _normalize_header(columns), 0
    known = KNOWN_COLUMNS | set(_normalize_header(field for _, field in settings.fields if field))
    candidates = [("", list[str](), 0)]
    for delimiter, rows in readings.items():
        max_width = 0
        for number, header in enumerate(map(_normalize_header, rows), start=1):
            width = sum(map(bool, header))
            # A later row that is no wider and has one known name is a record that holds a word such as "text".
            if width > max_width or len(known.intersection(header)) > 1:
                candidates.append((delimiter, header, number))
            max_width = max(max_width, width)
    delimiter, header, number = max(candidates, key=lambda row: (len(known.intersection(row[1])), len(row[1])))
    if not known.intersection(header):
        start = (delimiter or ", ").join(next(filter(any, readings.get(delimiter, ())), ()))[:80]
        message = f"has no header with a known column, such as `text`: it begins {start!r}."
        hint = "Name its columns with `fields: {text: ...}`, or if it has no header, list them in `columns`."
        raise UnreadableFileError(f"{name}:1", f"{message} {hint}")
    if duplicates := [column for column, count in Counter(filter(None, header)).items() if count > 1]:
        raise UnreadableFileError(f"{name}:{number}", f"has two columns called `{duplicates[0]}`. Rename one.")
    if num_titles := sum(bool("".join(cells).strip()) for cells in readings[delimiter][: number - 1]):
        counts["title line"] = num_titles
    return delimiter, header, number


def iter_table_rows(
    rows: Iterable[tuple[int, list[str]]], header: list[str], delimiter: str, counts: Counter[str]
) -> Iterator[Entry[Any]]:
    """Yields numbered rows of cells as dicts, or as a `BadRow`. Empty rows and repeated headers are only counted."""
    for number, cells in rows:
        if not "".join(cells).strip():
            counts[EMPTY_RECORD] += 1
        elif _normalize_header(cells) == header:
            counts["repeated header"] += 1
        else:
            yield Entry(number, _cells_to_row(header, cells, delimiter))


def _normalize_header(cells: Iterable[str]) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _cells_to_row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    # A spreadsheet whose delimiter is a semicolon leaves the commas in a single column unquoted.
    if len(header) == 1 and "".join(cells[1:]).strip():
        return {header[0]: delimiter.join(cells)}
    if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
        message = f"has {format_count(len(cells), 'cell')} under {format_count(len(header), 'column')}"
        hint = f"Put a cell that holds {delimiter!r} or a line break in double quotes."
        return BadRow(f"{message} ({', '.join(header)}). {hint}", delimiter.join(cells))
    return {column: cell for column, cell in zip(header, cells, strict=False) if column}
