"""How large an input may be. One record at a limit gets through every CPU stage under `ulimit -v` of 4 GB."""

import json
from collections.abc import Iterable
from typing import Any

RECORD_CHARACTERS = 4_000_000
"""Of a line, or of a record that has several. A tokenizer takes up to 650 bytes of memory for each."""
ANNOTATED_CHARACTERS = 1_000_000
"""Of the text in a record that is more than plain text, whose words or turns are each held apart."""
RECORD_LINES = 1_000_000
NESTING = 100
MEDIUM_BYTES = 200_000_000
"""Of an image, array or graph, unpacked."""
IMAGE_PIXELS = 64_000_000
EXPANSION = 1000
"""What a compressed file unpacks to, over what was read of it. Only the bytes past `FREE_EXPANSION` count."""
FREE_EXPANSION = 4_000_000
CONFIG_BYTES = 10_000_000
CONFIG_VALUES = 200_000
"""With every alias written out."""


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"nested more than {NESTING} levels deep")


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError alone, and gives nothing that is too deep for the code that goes on to walk it."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    may_be_deep = isinstance(text, bytes) or text.count("[") + text.count("{") > NESTING
    return shallow(value) if may_be_deep else value


def shallow(value: Any) -> Any:
    """Gives it back, or raises `TooDeep`."""
    level = [value]
    for _ in range(NESTING + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list | tuple)]):
            return value
        level = [item for each in containers for item in _items(each)]
    raise TooDeep


def _items(container: Any) -> Iterable[Any]:
    items: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return items
