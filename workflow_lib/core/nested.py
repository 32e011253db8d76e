"""Blocks of settings or fields that hold other blocks."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(block: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with its keys. An empty block counts as a value."""
    if isinstance(block, dict) and (block or not above):
        for key, value in block.items():
            yield from leaves(value, (*above, str(key)))
    else:
        yield above, block


def assign(block: dict[str, Any], dotted: str, value: Any) -> None:
    *path, last = dotted.split(".")
    for key in path:
        if not isinstance(block.get(key), dict):
            block[key] = {}
        block = block[key]
    block[last] = value


def flattened(block: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key, without empty blocks."""
    flat: dict[str, Any] = {}
    for key, value in block.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def unflattened(flat: Mapping[str, Any]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for dotted, value in flat.items():
        assign(block, dotted, value)
    return block


def merge_into(base: dict[str, Any], update: dict[str, Any]) -> None:
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            base[key] = dict(base[key])  # it may be shared, through a YAML anchor
            merge_into(base[key], value)
        else:
            base[key] = value
