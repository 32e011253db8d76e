"""Formats numbers and lists for messages."""

import json
import re
from collections.abc import Sequence


def format_setting(value: object) -> str:
    """Formats a setting's value as a user would write it in YAML: 1e-4, and not 0.0001."""
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.12e}")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def join_with_and(names: Sequence[str]) -> str:
    """Joins names as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_bytes(size: float) -> str:
    """Formats a size in decimal units, such as "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    """Formats a duration in seconds, minutes or hours, whichever suits its size."""
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_count(count: int, noun: str) -> str:
    """Formats a count with its noun in the singular or plural, such as "1 step" or "1,200 entities"."""
    plural = f"{noun[:-1]}ies" if noun.endswith("ty") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def is_share(metric: str) -> bool:
    """Returns whether a metric, by its name, runs from 0 to 1. People are shown such a metric as a percentage."""
    return bool(re.search(r"(?<![a-z])(f1|precision|recall|accuracy|exact.match|rouge)", metric.lower()))


def scale_score(metric: str, value: float) -> float:
    """Returns a metric's value in the unit that people are shown."""
    return 100 * value if is_share(metric) else value


def format_score(metric: str, value: float, sign: str = "") -> str:
    """Formats a share as a percentage, such as 58.44, and any other metric to four decimals. `sign` may be "+"."""
    return f"{scale_score(metric, value):{sign}.{2 if is_share(metric) else 4}f}"


def keep_cell_as_text(text: str) -> str:
    """Puts an apostrophe before a CSV cell that a spreadsheet would take for a formula, a number or a date."""
    is_converted = text.lstrip().startswith(("=", "+", "-", "@")) or not any(map(str.isalpha, text))
    return f"'{text}" if text and is_converted else text
