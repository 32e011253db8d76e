"""Reads a sheet of an Excel workbook as a table of text, so that a word such as "NA" or "None" stays a word."""

import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from openpyxl import load_workbook

from workflow_lib.core.errors import did_you_mean
from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows import ExcelSettings
from workflow_lib.formats.rows.header import MAX_DETECTION_LINES, find_header, iter_table_rows
from workflow_lib.formats.source_splits import find_split_name, match_source_split
from workflow_lib.sources.archives import check_unpacked_size
from workflow_lib.sources.text import UnreadableFileError

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    SyntaxError,
    LookupError,
    ValueError,
    TypeError,
    OSError,
    EOFError,
    RuntimeError,
)
"""What openpyxl lets through from the zip and XML parsers."""


def read_sheet_rows(path: Path, name: str, settings: ExcelSettings, counts: Counter[str]) -> Iterator[Entry[Any]]:
    """Yields each row as a dict by lower-case column name. An entry's `line` is the row's number in the sheet."""
    rows = enumerate(_iter_cells(path, name, settings), start=1)
    first = list(islice(rows, MAX_DETECTION_LINES))
    if any("".join(cells).strip() for _, cells in first):
        _, header, header_line = find_header({"": [cells for _, cells in first]}, name, settings, counts)
        padded = (
            (number, cells + [""] * (len(header) - len(cells))) for number, cells in chain(first[header_line:], rows)
        )
        yield from iter_table_rows(padded, header, "\t", counts)


def list_sheet_names(path: Path) -> list[str]:
    """Returns the names of a workbook's sheets, or none for a damaged one, which reading then reports."""
    with suppress(*_DAMAGE), _open_workbook(path, str(path)) as workbook:
        return list(workbook.sheetnames)
    return []


@contextmanager
def _open_workbook(path: Path, name: str) -> Iterator[Any]:
    with path.open("rb") as file:
        infos = zipfile.ZipFile(file).infolist()
        check_unpacked_size(path, name, sum(info.file_size for info in infos), len(infos))
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not read
            workbook = load_workbook(file, read_only=True, data_only=True)
        with closing(workbook):
            yield workbook


def _iter_cells(path: Path, name: str, settings: ExcelSettings) -> Iterator[list[str]]:
    try:
        with _open_workbook(path, name) as workbook:
            yield from _format_rows(_choose_sheet(workbook, name, settings))
    except _DAMAGE as error:
        message = f"is not a whole .xlsx workbook ({error}). Save it again as .xlsx or as CSV."
        raise UnreadableFileError(name, message) from None


def _choose_sheet(workbook: Any, name: str, settings: ExcelSettings) -> Any:
    """Returns the sheet that `sheet` names, or the only one with a table, or the one that is named for the split."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # which some programs write wrongly
    if settings.sheet:
        if settings.sheet not in sheets:
            raise UnreadableFileError(name, f"has no sheet '{settings.sheet}'. {did_you_mean(settings.sheet, sheets)}")
        return sheets[settings.sheet]
    tables = [title for title, sheet in sheets.items() if _has_header(sheet, settings)]
    filled = tables or [title for title, sheet in sheets.items() if any(map(any, sheet.values))] or list(sheets)[:1]
    by_split = {split: title for title in filled if (split := find_split_name(title))}
    if len(filled) == 1:
        return sheets[filled[0]]
    if split := match_source_split(settings.get_source_split(name), by_split, name):
        return sheets[by_split[split]]
    raise UnreadableFileError(name, f"has the sheets {', '.join(filled)}. Choose one with `sheet`.")


def _has_header(sheet: Any, settings: ExcelSettings) -> bool:
    """Returns whether a sheet has a header with a known column. A sheet of notes has none."""
    rows = list(islice(_format_rows(sheet), MAX_DETECTION_LINES))
    with suppress(UnreadableFileError):
        return bool(find_header({"": rows}, sheet.title, settings, Counter())[2])
    return False


def _format_rows(sheet: Any) -> Iterator[list[str]]:
    return ([_format_cell(value) for value in row] for row in sheet.values)


def _format_cell(value: Any) -> str:
    """Returns a cell as a spreadsheet shows it by default."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).removesuffix(" 00:00:00") if not isinstance(value, str) else value
