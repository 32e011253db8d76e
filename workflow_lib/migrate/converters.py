"""Reads a source's values. A `ValueError` that starts with "only" is for a sound value that cannot be kept."""

import math
from collections.abc import Callable, Mapping
from typing import Any

ValueConverter = Callable[[Any], Any]


def to_int(value: Any) -> int:
    if isinstance(value, bool) or not math.isfinite(number := to_float(value)) or number != int(number):
        raise ValueError("it is no whole number")
    return int(number)


def to_float(value: Any) -> float:
    try:
        if isinstance(value, bool) or not math.isfinite(number := float(value)):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ValueError("it is no number") from None
    return number


def to_float_or_none(value: Any) -> float | None:
    """Where 0 switches it off."""
    return to_float(value) or None


def to_bool(value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError("it is neither true nor false")
    return word in ("true", "1", "yes")


def to_str(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        raise ValueError("it is not one word or path")
    return str(value)


def to_str_list(value: Any) -> list[str]:
    """From a list, or from text with commas."""
    return [
        name.strip() for name in map(to_str, value if isinstance(value, list) else to_str(value).split(",")) if name
    ]


def map_choices(choices: Mapping[Any, Any]) -> ValueConverter:
    def choose(value: Any) -> Any:
        if (key := str(value).lower()) not in (known := {str(name).lower(): each for name, each in choices.items()}):
            raise ValueError(f"only {', '.join(known)} can be kept")
        return known[key]

    return choose


def allow_choices(*choices: str) -> ValueConverter:
    return map_choices({choice: choice for choice in choices})
