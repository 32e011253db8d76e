"""A JSON value a line, or one JSON array of them."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows.reader import BadRow, RowReader
from workflow_lib.formats.text import UnreadableFile, read_lines

_ARRAY_OF_RECORDS = re.compile(r"\s*\[\s*($|[\[{\]])")
_SEPARATOR = re.compile(r"\s*,?\s*")


class JsonlReader(RowReader):
    def rows(self) -> Iterator[Entry[Any]]:
        lines = ((number, line) for number, line in read_lines(self.path, self.name, self.settings.encoding))
        number, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
        if _ARRAY_OF_RECORDS.match(first) or first.strip() == "{":
            yield from self._spread_over_lines("\n".join([first, *(line for _, line in lines)]), number)
        else:
            yield from (Entry(at, _decode(line)) for at, line in chain([(number, first)], lines) if line.strip())

    def _spread_over_lines(self, text: str, first_line: int) -> Iterator[Entry[Any]]:
        text = text.rstrip()
        in_array = text.lstrip().startswith("[")
        position, line, counted = text.index("[") + 1 if in_array else 0, first_line, 0
        while (gap := _SEPARATOR.match(text, position)) and text[gap.end() : gap.end() + 2] != "]" * in_array:
            line, counted = line + text.count("\n", counted, gap.end()), gap.end()
            try:
                row, position = json.JSONDecoder().raw_decode(text, gap.end())
            except (ValueError, RecursionError) as error:
                at = first_line + error.lineno - 1 if isinstance(error, json.JSONDecodeError) else line
                raise UnreadableFile(f"{self.name}:{at}", _explain(error)) from None
            yield Entry(line, row)


def _decode(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return BadRow(_explain(error))


def _explain(error: Exception) -> str:
    why = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if isinstance(error, json.JSONDecodeError)
        else "too deep or too large"
    )
    return f"is not JSON ({why}). Write one whole record a line, with double quotes."
