"""Blocks of settings or fields that hold other blocks."""

from collections.abc import Iterator, Mapping
from typing import Any


def iter_leaves(block: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with its keys. An empty block counts as a value."""
    if isinstance(block, dict) and (block or not prefix):
        for key, value in block.items():
            yield from iter_leaves(value, (*prefix, str(key)))
    else:
        yield prefix, block


def set_dotted_key(block: dict[str, Any], dotted_key: str, value: Any) -> None:
    *path, last = dotted_key.split(".")
    for key in path:
        if not isinstance(block.get(key), dict):
            block[key] = {}
        block = block[key]
    block[last] = value


def flatten_dict(block: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key, without empty blocks."""
    flat: dict[str, Any] = {}
    for key, value in block.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def unflatten_dict(flat: Mapping[str, Any]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for dotted, value in flat.items():
        set_dotted_key(block, dotted, value)
    return block


def deep_update(base: dict[str, Any], update: dict[str, Any]) -> None:
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            base[key] = dict(base[key])  # it may be shared, through a YAML anchor
            deep_update(base[key], value)
        else:
            base[key] = value
