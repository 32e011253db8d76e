"""Reads a source's values. A `ValueError` that starts with "only" is for a sound value that cannot be kept."""

import math
from collections.abc import Callable, Mapping
from typing import Any

Convert = Callable[[Any], Any]


def whole(value: Any) -> int:
    if isinstance(value, bool) or not math.isfinite(number := real(value)) or number != int(number):
        raise ValueError("it is no whole number")
    return int(number)


def real(value: Any) -> float:
    try:
        if isinstance(value, bool) or not math.isfinite(number := float(value)):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ValueError("it is no number") from None
    return number


def limit(value: Any) -> float | None:
    """Where 0 switches it off."""
    return real(value) or None


def truth(value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError("it is neither true nor false")
    return word in ("true", "1", "yes")


def text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        raise ValueError("it is not one word or path")
    return str(value)


def names(value: Any) -> list[str]:
    """From a list, or from text with commas."""
    return [name.strip() for name in map(text, value if isinstance(value, list) else text(value).split(",")) if name]


def one_of(choices: Mapping[Any, Any]) -> Convert:
    def choose(value: Any) -> Any:
        if (key := str(value).lower()) not in (known := {str(name).lower(): each for name, each in choices.items()}):
            raise ValueError(f"only {', '.join(known)} can be kept")
        return known[key]

    return choose


def same(*choices: str) -> Convert:
    return one_of({choice: choice for choice in choices})
