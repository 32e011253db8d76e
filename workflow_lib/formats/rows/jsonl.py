"""A JSON value a line, a JSON array of them, or a Python dict a line. None is held in memory whole."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.core.limits import NestingTooDeepError, check_nesting_depth, parse_json
from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows.schema import BadRow
from workflow_lib.sources.text import UnreadableFileError, decode_line_chunks, read_lines, record_too_long_error

CHUNK_CHARS = 1 << 16
_ARRAY_OF_RECORDS = re.compile(r"\s*\[\s*($|[\[{\]])")
_BARE_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"')
"""A line that is one conversation, not an array of records."""
_SEPARATOR = re.compile(r"\s*,?\s*")
_MAX_TOKEN_CHARS = 16
"""An error this near the end of what has been read may only mean that more is to come."""


def read_json_rows(path: Path, name: str, encoding: str) -> Iterator[Entry[Any]]:
    with path.open("rb") as file:
        pieces = decode_line_chunks(file, name, encoding, CHUNK_CHARS)
        number, first = next((piece for piece in pieces if piece[1].strip()), (0, ""))
        if first.strip() == "{" or (_ARRAY_OF_RECORDS.match(first) and not _BARE_MESSAGES.match(first)):
            yield from _JsonStreamParser(name, number, first, (text for _, text in pieces)).entries()
            return
    yield from (
        Entry(number, _parse_json_line(line)) for number, line in read_lines(path, name, encoding) if line.strip()
    )


def read_literal_rows(path: Path, name: str, encoding: str) -> Iterator[Entry[Any]]:
    return (
        Entry(number, parse_python_literal(line)) for number, line in read_lines(path, name, encoding) if line.strip()
    )


class _JsonStreamParser:
    """Values that spread over lines, or share one."""

    def __init__(self, name: str, line: int, text: str, more: Iterator[str]) -> None:
        self._name, self._line, self._text, self._position, self._chunks = name, line, text.lstrip(), 0, more

    def entries(self) -> Iterator[Entry[Any]]:
        in_array = self._text.startswith("[")
        self._position += in_array
        while (ahead := self._peek_char()) != "]" * in_array:
            if not ahead:
                raise UnreadableFileError(
                    f"{self._name}:{self._last_line}", "is not JSON: the array has no end. Is it cut?"
                )
            yield Entry(self._line, self._parse_value())
        self._position += in_array
        if self._peek_char():
            raise UnreadableFileError(
                f"{self._name}:{self._line}", "goes on after its array. Keep one array in a file."
            )

    def _peek_char(self) -> str:
        self._last_line = self._line
        while (gap := _SEPARATOR.match(self._text, self._position)) and gap.end() == len(self._text):
            self._advance(gap.end())
            if not self._fill_buffer():
                break
        self._advance(gap.end() if gap else self._position)
        return self._text[self._position : self._position + 1]

    def _parse_value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._position)
                check_nesting_depth(value)
            except json.JSONDecodeError as error:
                may_go_on = error.pos >= len(self._text) - _MAX_TOKEN_CHARS or error.msg.startswith("Unterminated")
                line = self._line + self._text.count("\n", self._position, error.pos)
                if may_go_on and len(self._text) - self._position > limits.MAX_RECORD_CHARS:
                    raise record_too_long_error(
                        f"{self._name}:{self._line}", "Save the records as one array, or one a line."
                    ) from None
                if not (may_go_on and self._fill_buffer()):
                    raise UnreadableFileError(f"{self._name}:{line}", _describe_json_error(error)) from None
            except (ValueError, RecursionError) as error:
                raise UnreadableFileError(f"{self._name}:{self._line}", _describe_json_error(error)) from None
            else:
                self._advance(end)
                return value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _fill_buffer(self) -> bool:
        """At least doubles what is held, so that a long value is not parsed again for each piece."""
        held = len(self._text) - self._position
        pieces, wanted = [], max(CHUNK_CHARS, min(held, limits.MAX_RECORD_CHARS - held))
        while wanted > 0 and (piece := next(self._chunks, "")):
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._text, self._position = "".join([self._text[self._position :], *pieces]), 0
        return bool(pieces)


def _parse_json_line(line: str) -> Any:
    try:
        return parse_json(line)
    except ValueError as error:
        is_python = isinstance(parse_python_literal(line), dict)
        return BadRow(_describe_json_error(error) + " For Python dicts, set `format: dict_lines`." * is_python, line)


def parse_python_literal(line: str) -> Any:
    """Literals alone are read, and nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of backslashes that escape nothing
            return check_nesting_depth(ast.literal_eval(line.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return BadRow("is not a Python dict of plain values. Write one whole record a line.", line)


def _describe_json_error(error: Exception) -> str:
    if isinstance(error, NestingTooDeepError | RecursionError):
        return f"is {NestingTooDeepError()}. Flatten the record."
    why = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if isinstance(error, json.JSONDecodeError)
        else "a number is too long"
    )
    return f"is not JSON ({why}). Write one whole record a line, with double quotes."
