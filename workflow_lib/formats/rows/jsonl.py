"""Streams rows from JSON Lines, from a JSON array, or from one Python dict per line. No file is loaded whole."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workflow_lib.core import limits
from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows.schema import BadRow
from workflow_lib.sources.text import (
    UnreadableFileError,
    batch_lines,
    decode_line_chunks,
    read_lines,
    record_too_long_error,
)

if TYPE_CHECKING:
    from workflow_lib.formats.rows.reader import RowReader

CHUNK_CHARS = 1 << 16
"""How many characters of a JSON array are read at a time."""
_ARRAY_OF_RECORDS = re.compile(r"\s*\[\s*($|[\[{\]])")
_BARE_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"')
"""Matches a line that is one conversation, and not an array of records."""
_SEPARATOR = re.compile(r"\s*,?\s*")
_MAX_TOKEN_CHARS = 16
"""A syntax error this close to the end of the buffer may only mean that the rest of a token is still unread."""


def is_json_lines(path: Path, name: str, encoding: str) -> bool:
    """Returns whether a file has a value on each line, and is not an array or a series of indented objects."""
    with path.open("rb") as file:
        chunks = decode_line_chunks(file, name, encoding, CHUNK_CHARS)
        first = next((text for _, text in chunks if text.strip()), "")
    return first.strip() != "{" and not (_ARRAY_OF_RECORDS.match(first) and not _BARE_MESSAGES.match(first))


def read_json_lines(reader: "RowReader", encoding: str) -> Iterator[Entry[Any]]:
    """Yields the value on each non-blank line of the reader's file or span, or a `BadRow` for an invalid line.

    Once the reader has `text_fields`, it yields `TextColumns` for the batches of lines that are regular.
    """
    lines = read_lines(reader.path, reader.name, encoding, reader.span)
    while not (fields := reader.text_fields):
        if not (numbered := next(lines, None)):
            return
        yield from _parse_json_lines([numbered])
    from workflow_lib.formats.text_columns import read_json_texts

    for first, batch in batch_lines(lines):
        columns = read_json_texts(first, batch, fields, reader.counts)
        yield from [Entry(first, columns)] if columns else _parse_json_lines(enumerate(batch, first))


def _parse_json_lines(lines: Iterable[tuple[int, str]]) -> list[Entry[Any]]:
    return [Entry(number, _parse_json_line(line)) for number, line in lines if line.strip()]


def read_json_stream(path: Path, name: str, encoding: str) -> Iterator[Entry[Any]]:
    """Yields the values of a JSON array, or of a series of indented objects. An error raises `UnreadableFileError`."""
    with path.open("rb") as file:
        chunks = decode_line_chunks(file, name, encoding, CHUNK_CHARS)
        number, first = next(chunk for chunk in chunks if chunk[1].strip())
        yield from _JsonStreamParser(name, number, first, (text for _, text in chunks)).entries()


def read_literal_rows(path: Path, name: str, encoding: str) -> Iterator[Entry[Any]]:
    """Yields the Python literal on each non-blank line, or a `BadRow` for a line that is not one."""
    lines = read_lines(path, name, encoding)
    return (Entry(number, parse_python_literal(line)) for number, line in lines if line.strip())


class _JsonStreamParser:
    """Parses JSON values that span several lines or share one, and tracks the line where each starts."""

    def __init__(self, name: str, line: int, text: str, chunks: Iterator[str]) -> None:
        self._name, self._line, self._buffer, self._position, self._chunks = name, line, text.lstrip(), 0, chunks

    def entries(self) -> Iterator[Entry[Any]]:
        """Yields each item of a top-level array, or else each top-level value, with the line on which it starts."""
        closing = "]" if self._buffer.startswith("[") else ""
        self._position += len(closing)  # skips the opening bracket
        while (char := self._peek_char()) != closing:
            if not char:
                raise self._error(self._last_line, "is not JSON: the array has no end. Is the file cut short?")
            yield Entry(self._line, self._parse_value())
        self._position += len(closing)
        if self._peek_char():
            raise self._error(self._line, "goes on after its array. Keep one array in a file.")

    def _peek_char(self) -> str:
        """Skips white space and a comma, and returns the next character, or "" at the end of the file."""
        self._last_line = self._line
        while (gap := _SEPARATOR.match(self._buffer, self._position)) and gap.end() == len(self._buffer):
            self._advance(gap.end())
            if not self._fill_buffer():
                break
        self._advance(gap.end() if gap else self._position)
        return self._buffer[self._position : self._position + 1]

    def _parse_value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._buffer, self._position)
                limits.check_nesting_depth(value)
                self._advance(end)
                return value
            except json.JSONDecodeError as error:
                may_continue = error.pos >= len(self._buffer) - _MAX_TOKEN_CHARS or error.msg.startswith("Unterminated")
                if may_continue and len(self._buffer) - self._position > limits.MAX_RECORD_CHARS:
                    hint = "Save the records as one array, or one a line."
                    raise record_too_long_error(f"{self._name}:{self._line}", hint) from None
                if not (may_continue and self._fill_buffer()):
                    self._advance(error.pos)
                    raise self._error(self._line, _describe_json_error(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(self._line, _describe_json_error(error)) from None

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _fill_buffer(self) -> bool:
        """Reads on, and returns False at the end of the file.

        The unparsed text at least doubles, so that a long value is not parsed again for every chunk.
        """
        unparsed = len(self._buffer) - self._position
        chunks, num_missing = [], max(CHUNK_CHARS, min(unparsed, limits.MAX_RECORD_CHARS - unparsed))
        while num_missing > 0 and (chunk := next(self._chunks, "")):
            chunks.append(chunk)
            num_missing -= len(chunk)
        if chunks:
            self._buffer, self._position = "".join([self._buffer[self._position :], *chunks]), 0
        return bool(chunks)

    def _error(self, line: int, message: str) -> UnreadableFileError:
        return UnreadableFileError(f"{self._name}:{line}", message)


def _parse_json_line(line: str) -> Any:
    try:
        return limits.parse_json(line)
    except ValueError as error:
        hint = " For Python dicts, set `format: dict_lines`." if isinstance(parse_python_literal(line), dict) else ""
        return BadRow(_describe_json_error(error) + hint, line)


def parse_python_literal(line: str) -> Any:
    """Returns the value of a Python literal, or a `BadRow` if the line is not one. No code is run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of backslashes that escape nothing
            return limits.check_nesting_depth(ast.literal_eval(line.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return BadRow("is not a Python dict of plain values. Write one whole record a line.", line)


def _describe_json_error(error: Exception) -> str:
    if isinstance(error, limits.NestingTooDeepError | RecursionError):
        return f"is {limits.NestingTooDeepError()}. Flatten the record."
    reason = "a number is too long"
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return f"is not JSON ({reason}). Write one whole record a line, with double quotes."
