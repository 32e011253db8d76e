"""CSV and TSV, as spreadsheets save them: any delimiter, a title above the header, empty rows and columns."""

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
from workflow_lib.sources.text import UnreadableFileError, read_lines

DELIMITERS = ",;\t|"
MAX_DETECTION_LINES = 30


def read_csv_rows(path: Path, name: str, settings: CsvSettings, counts: Counter[str]) -> Iterator[Entry[Any]]:
    csv.field_size_limit(limits.MAX_RECORD_CHARS + limits.MAX_RECORD_LINES)
    meter = RecordSizeLimiter(
        read_lines(path, name, settings.encoding), name, "Look for an unclosed quotation mark there."
    )
    lines = (line for _, line in meter)
    first = list[str]()
    for text in islice(lines, MAX_DETECTION_LINES):
        first.append(text)
        meter.begin_record()
    if not any(line.strip() for line in first):
        return
    delimiter, header, passed = _find_header(first, name, settings)
    if titles := sum(bool(line.strip(f"{DELIMITERS} ")) for line in first[: max(passed - 1, 0)]):
        counts["title line"] = titles
    rows = csv.reader(
        (f"{line}\n" for line in chain(first[passed:], lines)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if settings.quoting else csv.QUOTE_NONE,
        skipinitialspace=bool(passed) and f"{delimiter} " in first[passed - 1],
        strict=True,
    )
    line = passed + 1
    try:
        for cells in rows:
            if not "".join(cells).strip():
                counts[EMPTY_RECORD] += 1
            elif delimiter == "\t" and _has_merged_rows(cells):
                raise csv.Error(f"it joins the lines up to {passed + rows.line_num}, each of which is a whole row")
            elif _normalize_header(cells) == header:
                counts["repeated header"] += 1
            else:
                yield Entry(line, _cells_to_row(header, cells, delimiter))
            line = passed + rows.line_num + 1
            meter.begin_record()
    except csv.Error as error:
        message = f"has a stray or unclosed quotation mark ({error}). Double those inside a quoted cell"
        raise UnreadableFileError(
            f"{name}:{line}", f"{message}, or if none is quoting, set `quoting: false`."
        ) from None


def _find_header(lines: list[str], name: str, settings: CsvSettings) -> tuple[str, list[str], int]:
    """The delimiter, the columns, and the lines up to the header: the row that names most known fields."""
    delimiters = settings.delimiter or DELIMITERS
    if settings.columns:
        split = {each: [len(_split_cells(line, each)) for line in lines] for each in delimiters}
        fitting = max(split, key=lambda each: split[each].count(len(settings.columns or ())))
        return fitting, _normalize_header(settings.columns), 0
    known = {*chain(*FIELD_ALIASES.values()), *_normalize_header(field for _, field in settings.fields if field)}
    candidates = [("", list[str](), 0)]
    for each in delimiters:
        widest = 0
        for number, line in enumerate(lines, start=1):
            names = _normalize_header(_split_cells(line, each))
            filled = sum(map(bool, names))
            if filled > widest or len(known.intersection(names)) > 1:  # else, a record that holds a word like "text"
                candidates.append((each, names, number))
            widest = max(widest, filled)
    delimiter, header, number = max(candidates, key=lambda row: (len(known.intersection(row[1])), len(row[1])))
    if not known.intersection(header):
        start = next(line for line in lines if line.strip())[:80]
        raise UnreadableFileError(
            f"{name}:1",
            f"has no header with a known column, such as `text`: it begins {start!r}. Name its columns with "
            "`fields: {text: ...}`, or if it has no header, list them in `columns`.",
        )
    if twice := [column for column, count in Counter(filter(None, header)).items() if count > 1]:
        raise UnreadableFileError(f"{name}:{number}", f"has two columns called `{twice[0]}`. Rename one.")
    return delimiter, header, number


def _split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])


def _normalize_header(cells: Iterable[str]) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _has_merged_rows(cells: list[str]) -> bool:
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 < len(cells) and all(line.count("\t") == len(cells) - 1 for line in filter(None, lines))


def _cells_to_row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    if len(header) == 1 and "".join(cells[1:]).strip():  # where the delimiter is a semicolon, commas go unquoted
        return {header[0]: delimiter.join(cells)}
    if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
        message = (
            f"has {format_count(len(cells), 'cell')} under {format_count(len(header), 'column')} ({', '.join(header)}). "
            f"Put a cell that holds {delimiter!r} or a line break in double quotes."
        )
        return BadRow(message, delimiter.join(cells))
    return {column: cell for column, cell in zip(header, cells, strict=False) if column}
