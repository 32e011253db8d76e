"""How large an input may be. One record at a limit gets through every CPU stage under `ulimit -v` of 4 GB."""

import json
from collections.abc import Iterable
from typing import Any

MAX_RECORD_CHARS = 4_000_000
"""Of a line, or of a record that has several. A tokenizer takes up to 650 bytes of memory for each."""
MAX_ANNOTATED_CHARS = 1_000_000
"""Of the text in a record that is more than plain text, whose words or turns are each held apart."""
MAX_RECORD_LINES = 1_000_000
MAX_NESTING_DEPTH = 100
MAX_MEDIA_BYTES = 200_000_000
"""Of an image, array or graph, unpacked."""
MAX_IMAGE_PIXELS = 64_000_000
MAX_COMPRESSION_RATIO = 1000
"""What a compressed file unpacks to, over what was read of it. Only the bytes past `FREE_EXPANSION` count."""
RATIO_EXEMPT_BYTES = 4_000_000
MAX_CONFIG_BYTES = 10_000_000
MAX_CONFIG_VALUES = 200_000
"""With every alias written out."""


class NestingTooDeepError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"nested more than {MAX_NESTING_DEPTH} levels deep")


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError alone, and gives nothing that is too deep for the code that goes on to walk it."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise NestingTooDeepError from None
    may_be_deep = isinstance(text, bytes) or text.count("[") + text.count("{") > MAX_NESTING_DEPTH
    return check_nesting_depth(value) if may_be_deep else value


def check_nesting_depth(value: Any) -> Any:
    """Gives it back, or raises `TooDeep`."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list | tuple)]):
            return value
        level = [item for each in containers for item in _child_values(each)]
    raise NestingTooDeepError


def _child_values(container: Any) -> Iterable[Any]:
    items: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return items
