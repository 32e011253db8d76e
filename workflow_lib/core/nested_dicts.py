"""Walks, flattens and merges nested dicts, such as configs."""

from collections.abc import Iterator, Mapping
from typing import Any


def iter_leaves(block: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields the key path and the value of each leaf. An empty dict below the top level counts as a leaf."""
    if isinstance(block, dict) and (block or not prefix):
        for key, value in block.items():
            yield from iter_leaves(value, (*prefix, str(key)))
    else:
        yield prefix, block


def set_dotted_key(block: dict[str, Any], dotted_key: str, value: Any) -> None:
    """Sets a key such as `a.b.c` in place. Anything on the way that is missing or no dict becomes a new dict."""
    *path, last = dotted_key.split(".")
    for key in path:
        if not isinstance(block.get(key), dict):
            block[key] = {}
        block = block[key]
    block[last] = value


def flatten_dict(block: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves by their dotted keys. Empty dicts are left out."""
    flat: dict[str, Any] = {}
    for key, value in block.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def unflatten_dict(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Builds nested dicts from dotted keys."""
    block: dict[str, Any] = {}
    for dotted, value in flat.items():
        set_dotted_key(block, dotted, value)
    return block


def deep_update(base: dict[str, Any], update: dict[str, Any]) -> None:
    """Merges `update` into `base` in place. Dicts are merged recursively, and any other value is replaced."""
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            base[key] = dict(base[key])  # a copy, since a YAML anchor may share this dict
            deep_update(base[key], value)
        else:
            base[key] = value
