"""Converts the raw value of a source's setting, often a command-line string, to a typed value.

A converter raises `ValueError` for a malformed value. The message becomes the reason in the mapping table.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

ValueConverter = Callable[[Any], Any]
"""A function from a setting's raw value to its typed value."""


class UnsupportedValueError(ValueError):
    """Raised for a value that is valid in the source tool, but has no equivalent in Shardline."""


def to_int(value: Any) -> int:
    """Returns the value as an int. Forms such as "1e3" and 2.0 are accepted, and booleans are not."""
    if isinstance(value, bool) or not (number := to_float(value)).is_integer():
        raise ValueError("the value is not an integer")
    with suppress(ValueError):
        return int(value)  # exact, where the float has lost the digits past 2**53
    return int(number)


def to_float(value: Any) -> float:
    """Returns the value as a finite float. Booleans are not accepted."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    raise ValueError("the value is not a number")


def to_float_or_none(value: Any) -> float | None:
    """Returns the value as a float, or None for 0, with which tools switch off a limit such as gradient clipping."""
    return to_float(value) or None


def to_bool(value: Any) -> bool:
    """Returns True for true, 1 or yes, and False for false, 0 or no, in any letter case."""
    if (word := str(value).lower()) not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError("the value is neither true nor false")
    return word in ("true", "1", "yes")


def to_str(value: Any) -> str:
    """Returns a string or number as a string. Lists, dicts, booleans and None are not accepted."""
    if value is None or isinstance(value, dict | list | bool):
        raise ValueError("the value is not a single word or path")
    return str(value)


def to_str_list(value: Any) -> list[str]:
    """Returns the non-empty items of a list or of a comma-separated string, as stripped strings."""
    items = value if isinstance(value, list) else to_str(value).split(",")
    return [item.strip() for item in map(to_str, items) if item.strip()]


def one_of(choices: Mapping[Any, Any] | Sequence[str]) -> ValueConverter:
    """Returns a converter that accepts only `choices`, in any letter case, and else raises `UnsupportedValueError`.

    If `choices` is a mapping, the converter accepts its keys and returns the corresponding values.
    """
    pairs = choices.items() if isinstance(choices, Mapping) else [(name, name) for name in choices]
    results = {str(name).lower(): result for name, result in pairs}

    def convert(value: Any) -> Any:
        if (name := str(value).lower()) not in results:
            raise UnsupportedValueError(f"only {', '.join(results)} can be kept")
        return results[name]

    return convert


def to_step_count(value: Any) -> int:
    """Returns a number of steps. Raises `UnsupportedValueError` for a fraction, which transformers allows."""
    if 0 < to_float(value) < 1:
        raise UnsupportedValueError("only a count of steps can be kept, not a fraction")
    return to_int(value)
