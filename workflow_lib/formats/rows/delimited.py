"""Reads CSV and TSV as spreadsheets save them: any delimiter, a title above the header, empty rows and columns."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.core.formatting import format_count
from workflow_lib.formats.base import EMPTY_RECORD, Entry
from workflow_lib.formats.record_limits import RecordSizeLimiter
from workflow_lib.formats.rows import CsvSettings
from workflow_lib.formats.rows.schema import FIELD_ALIASES, BadRow
from workflow_lib.sources.text import UnreadableFileError

DELIMITERS = ",;\t|"
"""The delimiters that are tried if the config sets none."""
MAX_DETECTION_LINES = 30
"""How many of a file's first lines are searched for the header."""


def read_csv_rows(path: Path, name: str, settings: CsvSettings, counts: Counter[str]) -> Iterator[Entry[Any]]:
    """Yields each row as a dict by lower-case column name, or as a `BadRow` if its cells do not fit the header.

    Title lines, empty rows and repeated headers are skipped and counted. Broken quoting raises `UnreadableFileError`.
    `name` is the file's name in messages, and `counts` gets those counts, keyed by a noun such as "title line".
    """
    csv.field_size_limit(limits.MAX_RECORD_CHARS + limits.MAX_RECORD_LINES)
    limiter = RecordSizeLimiter(path, name, settings.encoding, "Look for an unclosed quotation mark there.")
    lines, first_lines = (line for _, line in limiter), list[str]()
    for line in islice(lines, MAX_DETECTION_LINES):
        first_lines.append(line)
        limiter.begin_record()
    if not any(line.strip() for line in first_lines):
        return
    delimiter, header, header_line = _find_header(first_lines, name, settings)
    if num_titles := sum(bool(line.strip(f"{DELIMITERS} ")) for line in first_lines[: max(header_line - 1, 0)]):
        counts["title line"] = num_titles
    rows = csv.reader(
        (f"{line}\n" for line in chain(first_lines[header_line:], lines)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if settings.quoting else csv.QUOTE_NONE,
        skipinitialspace=header_line > 0 and f"{delimiter} " in first_lines[header_line - 1],
        strict=True,
    )
    number = header_line + 1
    try:
        for cells in rows:
            if not "".join(cells).strip():
                counts[EMPTY_RECORD] += 1
            elif delimiter == "\t" and _has_merged_rows(cells):
                raise csv.Error(f"it joins the lines up to {header_line + rows.line_num}, each of which is a whole row")
            elif _normalize_header(cells) == header:
                counts["repeated header"] += 1
            else:
                yield Entry(number, _cells_to_row(header, cells, delimiter))
            number = header_line + rows.line_num + 1
            limiter.begin_record()
    except csv.Error as error:
        hint = "Double each quotation mark inside a quoted cell, or if no cell is quoted, set `quoting: false`."
        message = f"has a stray or unclosed quotation mark ({error}). {hint}"
        raise UnreadableFileError(f"{name}:{number}", message) from None


def _find_header(lines: list[str], name: str, settings: CsvSettings) -> tuple[str, list[str], int]:
    """Returns the delimiter, the column names, and the header's line number, which is 0 if `columns` is set.

    The header is the row that names the most known fields.
    """
    delimiters = settings.delimiter or DELIMITERS
    if columns := settings.columns:
        delimiter = max(delimiters, key=lambda sep: sum(len(_split_cells(line, sep)) == len(columns) for line in lines))
        return delimiter, _normalize_header(columns), 0
    known = {*chain(*FIELD_ALIASES.values()), *_normalize_header(field for _, field in settings.fields if field)}
    candidates = [("", list[str](), 0)]
    for delimiter in delimiters:
        max_width = 0
        for number, line in enumerate(lines, start=1):
            header = _normalize_header(_split_cells(line, delimiter))
            width = sum(map(bool, header))
            # A later row that is no wider and has one known name is a record that holds a word such as "text".
            if width > max_width or len(known.intersection(header)) > 1:
                candidates.append((delimiter, header, number))
            max_width = max(max_width, width)
    delimiter, header, number = max(candidates, key=lambda row: (len(known.intersection(row[1])), len(row[1])))
    if not known.intersection(header):
        start = next(line for line in lines if line.strip())[:80]
        message = f"has no header with a known column, such as `text`: it begins {start!r}."
        hint = "Name its columns with `fields: {text: ...}`, or if it has no header, list them in `columns`."
        raise UnreadableFileError(f"{name}:1", f"{message} {hint}")
    if duplicates := [column for column, count in Counter(filter(None, header)).items() if count > 1]:
        raise UnreadableFileError(f"{name}:{number}", f"has two columns called `{duplicates[0]}`. Rename one.")
    return delimiter, header, number


def _split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])


def _normalize_header(cells: Iterable[str]) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _has_merged_rows(cells: list[str]) -> bool:
    """Returns whether a stray quotation mark has joined several complete TSV rows into one."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines if line)


def _cells_to_row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    # A spreadsheet whose delimiter is a semicolon leaves the commas in a single column unquoted.
    if len(header) == 1 and "".join(cells[1:]).strip():
        return {header[0]: delimiter.join(cells)}
    if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
        message = f"has {format_count(len(cells), 'cell')} under {format_count(len(header), 'column')}"
        hint = f"Put a cell that holds {delimiter!r} or a line break in double quotes."
        return BadRow(f"{message} ({', '.join(header)}). {hint}", delimiter.join(cells))
    return {column: cell for column, cell in zip(header, cells, strict=False) if column}
