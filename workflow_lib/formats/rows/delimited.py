"""Reads CSV and TSV as spreadsheets save them: any delimiter, a title above the header, empty rows and columns."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.formats.base import Entry
from workflow_lib.formats.record_limits import RecordSizeLimiter
from workflow_lib.formats.rows import CsvSettings
from workflow_lib.formats.rows.header import MAX_DETECTION_LINES, find_header, iter_table_rows
from workflow_lib.sources.text import UnreadableFileError

DELIMITERS = ",;\t|"
"""The delimiters that are tried if the config sets none."""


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
    readings = {sep: [_split_cells(line, sep) for line in first_lines] for sep in settings.delimiter or DELIMITERS}
    delimiter, header, header_line = find_header(readings, name, settings, counts)
    rows = csv.reader(
        (f"{line}\n" for line in chain(first_lines[header_line:], lines)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if settings.quoting else csv.QUOTE_NONE,
        skipinitialspace=header_line > 0 and f"{delimiter} " in first_lines[header_line - 1],
        strict=True,
    )

    def number_rows() -> Iterator[tuple[int, list[str]]]:
        number = header_line + 1
        try:
            for cells in rows:
                if delimiter == "\t" and _has_merged_rows(cells):
                    raise csv.Error(
                        f"it joins the lines up to {header_line + rows.line_num}, each of which is a whole row"
                    )
                yield number, cells
                number = header_line + rows.line_num + 1
                limiter.begin_record()
        except csv.Error as error:
            hint = "Double each quotation mark inside a quoted cell, or if no cell is quoted, set `quoting: false`."
            message = f"has a stray or unclosed quotation mark ({error}). {hint}"
            raise UnreadableFileError(f"{name}:{number}", message) from None

    yield from iter_table_rows(number_rows(), header, delimiter, counts)


def _split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])


def _has_merged_rows(cells: list[str]) -> bool:
    """Returns whether a stray quotation mark has joined several complete TSV rows into one."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines if line)
