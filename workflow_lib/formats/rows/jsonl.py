"""A JSON value a line, a JSON array of them, or a Python dict a line. None is held in memory whole."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.core.limits import TooDeep, parse_json, shallow
from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows.shape import BadRow
from workflow_lib.sources.text import UnreadableFile, decode_pieces, read_lines, too_long

PIECE = 1 << 16
_ARRAY_OF_RECORDS = re.compile(r"\s*\[\s*($|[\[{\]])")
_BARE_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"')
"""A line that is one conversation, not an array of records."""
_SEPARATOR = re.compile(r"\s*,?\s*")
_LONGEST_ATOM = 16
"""An error this near the end of what has been read may only mean that more is to come."""


def json_rows(path: Path, name: str, encoding: str) -> Iterator[Entry[Any]]:
    with path.open("rb") as file:
        pieces = decode_pieces(file, name, encoding, PIECE)
        number, first = next((piece for piece in pieces if piece[1].strip()), (0, ""))
        if first.strip() == "{" or (_ARRAY_OF_RECORDS.match(first) and not _BARE_MESSAGES.match(first)):
            yield from _ValueStream(name, number, first, (text for _, text in pieces)).entries()
            return
    yield from (Entry(number, _decode(line)) for number, line in read_lines(path, name, encoding) if line.strip())


def literal_rows(path: Path, name: str, encoding: str) -> Iterator[Entry[Any]]:
    return (Entry(number, read_literal(line)) for number, line in read_lines(path, name, encoding) if line.strip())


class _ValueStream:
    """Values that spread over lines, or share one."""

    def __init__(self, name: str, line: int, text: str, more: Iterator[str]) -> None:
        self._name, self._line, self._text, self._at, self._more = name, line, text.lstrip(), 0, more

    def entries(self) -> Iterator[Entry[Any]]:
        in_array = self._text.startswith("[")
        self._at += in_array
        while (ahead := self._next_character()) != "]" * in_array:
            if not ahead:
                raise UnreadableFile(f"{self._name}:{self._last}", "is not JSON: the array has no end. Is it cut?")
            yield Entry(self._line, self._value())
        self._at += in_array
        if self._next_character():
            raise UnreadableFile(f"{self._name}:{self._line}", "goes on after its array. Keep one array in a file.")

    def _next_character(self) -> str:
        self._last = self._line
        while (gap := _SEPARATOR.match(self._text, self._at)) and gap.end() == len(self._text):
            self._advance(gap.end())
            if not self._read_on():
                break
        self._advance(gap.end() if gap else self._at)
        return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
                shallow(value)
            except json.JSONDecodeError as error:
                may_go_on = error.pos >= len(self._text) - _LONGEST_ATOM or error.msg.startswith("Unterminated")
                line = self._line + self._text.count("\n", self._at, error.pos)
                if may_go_on and len(self._text) - self._at > limits.RECORD_CHARACTERS:
                    raise too_long(
                        f"{self._name}:{self._line}", "Save the records as one array, or one a line."
                    ) from None
                if not (may_go_on and self._read_on()):
                    raise UnreadableFile(f"{self._name}:{line}", _explain(error)) from None
            except (ValueError, RecursionError) as error:
                raise UnreadableFile(f"{self._name}:{self._line}", _explain(error)) from None
            else:
                self._advance(end)
                return value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_on(self) -> bool:
        """At least doubles what is held, so that a long value is not parsed again for each piece."""
        held = len(self._text) - self._at
        pieces, wanted = [], max(PIECE, min(held, limits.RECORD_CHARACTERS - held))
        while wanted > 0 and (piece := next(self._more, "")):
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)


def _decode(line: str) -> Any:
    try:
        return parse_json(line)
    except ValueError as error:
        is_python = isinstance(read_literal(line), dict)
        return BadRow(_explain(error) + " For Python dicts, set `format: dict_lines`." * is_python, line)


def read_literal(line: str) -> Any:
    """Literals alone are read, and nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of backslashes that escape nothing
            return shallow(ast.literal_eval(line.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return BadRow("is not a Python dict of plain values. Write one whole record a line.", line)


def _explain(error: Exception) -> str:
    if isinstance(error, TooDeep | RecursionError):
        return f"is {TooDeep()}. Flatten the record."
    why = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if isinstance(error, json.JSONDecodeError)
        else "a number is too long"
    )
    return f"is not JSON ({why}). Write one whole record a line, with double quotes."
