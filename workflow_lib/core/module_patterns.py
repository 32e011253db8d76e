"""Matches a model's dotted module names against patterns.

`*` matches any text, `?` one character, `{*}` any number, and `{a-b}` a number from a to b.
"""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

_TOKEN = re.compile(r"\{[^{}]*\}|.", re.DOTALL)


def compile_module_pattern(pattern: str) -> re.Pattern[str]:
    """Translates a module pattern into a regular expression. Raises ValueError for malformed braces."""
    return re.compile("".join(map(_token_to_regex, _TOKEN.findall(pattern))))


def _token_to_regex(token: str) -> str:
    if token in ("*", "?"):
        return ".*" if token == "*" else "."
    if token == "{*}":
        return r"\d+"
    if token[0] not in "{}":
        return re.escape(token)
    if (bounds := re.fullmatch(r"\{(\d{1,4})-(\d{1,4})\}", token)) and int(bounds[1]) <= int(bounds[2]):
        return f"(?:{'|'.join(map(str, range(int(bounds[1]), int(bounds[2]) + 1)))})"
    raise ValueError(f"'{token}' is not a pattern. Use {{*}} for any number, or a rising range such as {{0-3}}")


def _validate_pattern(pattern: str) -> str:
    compile_module_pattern(pattern)
    return pattern


ModulePatterns = Annotated[
    list[Annotated[str, AfterValidator(_validate_pattern)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
"""Defines the type of a setting that takes one module pattern or a list of them."""
