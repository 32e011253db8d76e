"""Quotes, variables and arithmetic. What only a running shell could know stays as it was written."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from workflow_lib.core.errors import ShardlineError

MAX_VALUE_LENGTH = 1 << 20
NO_BREAK_SPACE = "\u00a0"
"""Keeps an unknown `$(command with arguments)` one word."""

ShellVariables = dict[str, str | list[str]]

_CLOSING_BRACKETS = {"(": ")", "{": "}", "[": "]"}
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]")
_PARAMETER_EXPANSION = re.compile(r"([A-Za-z_]\w*|\d+)(?:\[([@*]|\d+)\])?(:?[-=?+]|##?|%%?|)(.*)", re.DOTALL)
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: int(a**b) if 0 <= b < 64 else 1 // 0,
    ast.USub: operator.neg,
}


def has_unresolved_expansion(text: str) -> bool:
    return bool(re.search(r"\$[\w({\[]|`", text))


class ShellExpander:
    def __init__(self) -> None:
        self.variables: ShellVariables = {}

    def expand_words(self, source: str) -> list[str]:
        """The arguments that one word of a command becomes."""
        words, is_open = list[str](), False
        for text, splits in self._iter_segments(source):
            parts = re.split(r"[ \t\n]+", text) if splits else text.split("\0")
            for number, part in enumerate(parts):
                is_open = is_open and not number
                if part or not splits:
                    words += [] if is_open else [""]
                    words[-1], is_open = words[-1] + part, True
        return words

    def expand_text(self, source: str) -> str:
        """As in an assignment, where nothing is split."""
        return _check_length("".join(text for text, _ in self._iter_segments(source)).replace("\0", " "))

    def expand_quoted(self, source: str, escapable: str = '$`\\"') -> str:
        """The inside of double quotes, or of a here-document."""
        parts, at = [], 0
        while at < len(source):
            if source[at] == "\\" and source[at + 1 : at + 2] in (*escapable, "\n"):
                part, at = source[at + 1].replace("\n", ""), at + 2
            elif source[at] in "$`":
                part, at = self._expand_substitution(source, at)
            else:
                part, at = source[at], at + 1
            parts.append(part)
        return _check_length("".join(parts))

    def evaluate_arithmetic(self, expression: str) -> int | None:
        def value(node: Any) -> int:
            match node:
                case ast.Constant(value=int(number)):
                    return number
                case ast.Name():
                    return int(str(self.variables[node.id]))
                case ast.BinOp():
                    result = _OPERATORS[type(node.op)](value(node.left), value(node.right))
                    return result if abs(result) < 2**63 else 1 // 0
                case ast.UnaryOp():
                    return _OPERATORS[type(node.op)](value(node.operand))
            raise ValueError

        with suppress(SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
            return value(ast.parse(" ".join(self.expand_quoted(expression).split()), mode="eval").body)
        return None

    def _iter_segments(self, source: str) -> Iterator[tuple[str, bool]]:
        """Each with whether spaces split it."""
        at = 0
        while at < len(source):
            if source[at] == "'":
                end = (source + "'").index("'", at + 1)
                yield source[at + 1 : end], False
                at = end + 1
            elif source[at] == '"':
                end = _find_closing_quote(source, at)
                yield self.expand_quoted(source[at + 1 : end]), False
                at = end + 1
            elif source[at] == "\\":
                yield from [(source[at + 1 : at + 2], False)] if source[at + 1 : at + 2] != "\n" else []
                at += 2
            elif source[at] in "$`":
                text, at = self._expand_substitution(source, at)
                yield text.replace("\0", " "), True
            else:
                yield source[at], False
                at += 1

    def _expand_substitution(self, source: str, at: int) -> tuple[str, int]:
        """Its value, and where it ends. An array's members are parted by NUL."""
        value, opener = None, source[at + 1 : at + 2]
        if source[at] == "`":
            end = (source + "`").index("`", at + 1) + 1
            value = self._expand_command(source[at + 1 : end - 1])
        elif opener in _CLOSING_BRACKETS:
            end = _find_bracket_end(source, at + 1)
            inside = source[at + 2 : end - 1]
            is_sum = opener == "[" or (opener == "(" and inside.startswith("(") and inside.endswith(")"))
            value = (
                self.evaluate_arithmetic(inside)
                if is_sum
                else self._expand_parameter(inside)
                if opener == "{"
                else self._expand_command(inside)
            )
        elif name := _VARIABLE_NAME.match(source, at + 1):
            end, value = name.end(), self._expand_parameter(name[0]) if name[0] not in "@*" else ""
        else:
            return "$", at + 1
        return re.sub(r"\s", NO_BREAK_SPACE, source[at:end]) if value is None else str(value), end

    def _expand_command(self, command: str) -> int | str | None:
        if sum_ := re.fullmatch(r"\s*expr\s+(.*)", command, re.DOTALL):
            return self.evaluate_arithmetic(sum_[1].replace("\\*", "*"))
        return "." if command.strip() == "pwd" else None

    def _expand_parameter(self, inside: str) -> str | None:
        if not (match := _PARAMETER_EXPANSION.fullmatch(inside)) or (match[4] and not match[3]):
            return None
        name, index, operation, argument = match.groups()
        held = self.variables.get(name)
        if isinstance(held, list):
            held = "\0".join(held if index in ("@", "*") else held[int(index or 0) :][:1])
        is_unset = held is None or (operation.startswith(":") and not held)
        match operation.lstrip(":"):
            case "-" | "=" if is_unset:
                held = self.expand_text(argument)
                self.variables |= {name: held} if "=" in operation else {}
            case "+":
                return "" if is_unset else self.expand_text(argument)
            case "#" | "##" | "%" | "%%" if held is not None:
                return _strip_pattern(held, operation, self.expand_text(argument))
        return held


def _strip_pattern(text: str, operation: str, pattern: str) -> str:
    from_start, cuts = operation[0] == "#", range(min(len(text), 4096) + 1)
    for length in reversed(cuts) if len(operation) == 2 else cuts:
        cut = length if from_start else len(text) - length
        if fnmatchcase(text[:cut] if from_start else text[cut:], pattern):
            return text[cut:] if from_start else text[:cut]
    return text


def _find_bracket_end(source: str, at: int) -> int:
    depth, opener = 0, source[at]
    for end in range(at, len(source)):
        depth += (source[end] == opener) - (source[end] == _CLOSING_BRACKETS[opener])
        if not depth:
            return end + 1
    return len(source)


def _find_closing_quote(source: str, at: int) -> int:
    at += 1
    while at < len(source) and source[at] != '"':
        opens = source[at] == "$" and source[at + 1 : at + 2] in ("(", "{")
        at = _find_bracket_end(source, at + 1) if opens else at + 1 + (source[at] == "\\")
    return at


def _check_length(text: str) -> str:
    if len(text) > MAX_VALUE_LENGTH:
        raise ShardlineError(f"A value in the script grows past {MAX_VALUE_LENGTH:,} characters. Check its variables.")
    return text
