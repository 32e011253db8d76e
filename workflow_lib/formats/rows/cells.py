"""Decodes the lists that a table holds as text: as JSON, as Python prints them, or as NumPy prints them."""

import re
from contextlib import suppress
from typing import Any

from workflow_lib.core import limits
from workflow_lib.formats.rows.jsonl import parse_python_literal
from workflow_lib.formats.rows.schema import BadRow

_NUMPY_SYNTAX = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
      | (?P<dtype>,\s*+dtype=(?:'[^']*+'|\w++))
      | (?P<call>\b(?:array|list|np\.\w++)(?=\())
      | (?P<gap>(?<=['"\d\]})])\s++(?=['"\d\[{(.-]|array|list|np\.))""",
    re.VERBOSE,
)
"""NumPy leaves out the commas, and Python would join `['a' 'b']` into one word. Strings are matched to be kept."""


def decode_cell(text: str) -> Any:
    """Returns the list or dict that a cell spells, or None if it spells none."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    with suppress(ValueError):
        return limits.parse_json(text)
    value = parse_python_literal(
        _NUMPY_SYNTAX.sub(lambda match: match["string"] or (", " if match["gap"] else ""), text)
    )
    with suppress(TypeError):
        return None if isinstance(value, BadRow) else _as_json(value)
    return None


def _as_json(value: Any) -> Any:
    """Turns tuples into lists. Raises `TypeError` for what JSON lacks, such as the `...` of a shortened array."""
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError
