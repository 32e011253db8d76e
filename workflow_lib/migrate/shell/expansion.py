"""Expands bash words: quotes, variables and arithmetic. What only a running shell could know is left as written."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from workflow_lib.core.errors import ShardlineError

MAX_VALUE_LENGTH = 1 << 20
"""The most characters that an expansion may produce, so that a script cannot exhaust memory."""
NO_BREAK_SPACE = "\u00a0"
"""Replaces the spaces in an unresolved `$(command with arguments)`, so that the text stays one word."""

_CLOSING_BRACKETS = {"(": ")", "{": "}", "[": "]"}
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]")
_PARAMETER_EXPANSION = re.compile(r"([A-Za-z_]\w*|\d{1,9}|[@*])(?:\[([@*]|\d+)\])?(:?[-=?+]|##?|%%?|)(.*)", re.DOTALL)
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    # Bash divides towards zero, and Python towards minus infinity.
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


def has_unresolved_expansion(text: str) -> bool:
    """Returns whether expanded text still holds a `$name`, `$(...)` or backquote, whose value is unknown."""
    return bool(re.search(r"\$[\w({\[]|`", text))


class ShellExpander:
    """Expands bash source text, using only the variables that the caller has set."""

    def __init__(self) -> None:
        self.variables: dict[str, str | list[str]] = {}
        """The shell variables by name. An array is a list."""
        self.arguments: list[str] = []
        """The positional parameters: `$1`, `$2`, ... and `$@`."""

    def expand_words(self, source: str) -> list[str]:
        """Returns the arguments that one word of a command becomes, after expansion and word splitting."""
        array = re.fullmatch(r'"\$(?:@|\{@\}|\{(\w+)\[@\]\})"', source)
        if array and (self.variables.get(array[1]) if array[1] else self.arguments) == []:
            return []  # despite the quotes, an empty "$@" or "${array[@]}" gives no argument
        words, in_word = list[str](), False
        for text, splits in self._iter_segments(source):
            for index, part in enumerate(re.split(r"[ \t\n]+", text) if splits else text.split("\0")):
                in_word = in_word and index == 0
                if part or not splits:
                    words.append(words.pop() + part if in_word else part)
                    in_word = True
        return words

    def expand_text(self, source: str) -> str:
        """Returns a word expanded without word splitting, as on the right of an assignment."""
        return _check_length("".join(text for text, _ in self._iter_segments(source)).replace("\0", " "))

    def expand_quoted(self, source: str, escapable: str = '$`\\"') -> str:
        """Expands the inside of double quotes or of a here-document. A backslash escapes only `escapable`."""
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
        """Returns the value of the inside of `$((...))`, or None if the value is unknown, invalid or over 64 bits."""

        def evaluate(node: Any) -> int:
            match node:
                case ast.Constant(value=int(number)):
                    return number
                case ast.Name():
                    return int(str(self.variables[node.id]))
                case ast.BinOp():
                    left, right = evaluate(node.left), evaluate(node.right)
                    is_bad_power = isinstance(node.op, ast.Pow) and not 0 <= right < 64
                    if not is_bad_power and abs(result := _OPERATORS[type(node.op)](left, right)) < 2**63:
                        return result
                case ast.UnaryOp():
                    return _OPERATORS[type(node.op)](evaluate(node.operand))
            raise ValueError

        with suppress(SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
            return evaluate(ast.parse(" ".join(self.expand_quoted(expression).split()), mode="eval").body)
        return None

    def _iter_segments(self, source: str) -> Iterator[tuple[str, bool]]:
        """Yields the expanded pieces of a word, each with whether word splitting applies to the piece."""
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
                if source[at + 1 : at + 2] != "\n":
                    yield source[at + 1 : at + 2], False
                at += 2
            elif source[at] in "$`":
                text, at = self._expand_substitution(source, at)
                yield _check_length(text).replace("\0", " "), True
            else:
                yield source[at], False
                at += 1

    def _expand_substitution(self, source: str, at: int) -> tuple[str, int]:
        """Returns the value of the `$...` or backquote at `at`, and its end. NUL separates an array's elements."""
        value: int | str | None
        opener = source[at + 1 : at + 2]
        if source[at] == "`":
            end = (source + "`").index("`", at + 1) + 1
            value = self._expand_command(source[at + 1 : end - 1])
        elif opener in _CLOSING_BRACKETS:
            end = _find_bracket_end(source, at + 1)
            inside = source[at + 2 : end - 1]
            if opener == "[" or (opener == "(" and inside.startswith("(") and inside.endswith(")")):
                value = self.evaluate_arithmetic(inside)
            else:
                value = self._expand_parameter(inside) if opener == "{" else self._expand_command(inside)
        elif name := _VARIABLE_NAME.match(source, at + 1):
            end, value = name.end(), self._expand_parameter(name[0])
        else:
            return "$", at + 1
        return re.sub(r"\s", NO_BREAK_SPACE, source[at:end]) if value is None else str(value), end

    def _expand_command(self, command: str) -> int | str | None:
        """Returns the output of `expr` or `pwd`, and None for any other command."""
        if expr := re.fullmatch(r"\s*expr\s+(.*)", command, re.DOTALL):
            return self.evaluate_arithmetic(expr[1].replace("\\*", "*"))
        return "." if command.strip() == "pwd" else None

    def _expand_parameter(self, inside: str) -> str | None:
        """Returns the value of `${inside}`, or None if the variable is unknown or the form is not implemented."""
        if not (match := _PARAMETER_EXPANSION.fullmatch(inside)) or (match[4] and not match[3]):
            return None
        name, index, operation, operand = match.groups()
        value = self.variables.get(name)
        if name in ("@", "*"):
            value, index = self.arguments, name
        elif name.isdigit() and 0 < int(name) <= len(self.arguments):
            value = self.arguments[int(name) - 1]
        if isinstance(value, list):
            elements = value if index in ("@", "*") else value[int(index or 0) :][:1]
            value = (" " if index == "*" else "\0").join(elements)
        is_unset = value is None or (operation.startswith(":") and not value)
        match operation.lstrip(":"):
            case "-" | "=" if is_unset:
                value = self.expand_text(operand)
                if "=" in operation:
                    self.variables[name] = value
            case "+":
                return "" if is_unset else self.expand_text(operand)
            case "#" | "##" | "%" | "%%" if value is not None:
                return _strip_pattern(value, operation, self.expand_text(operand))
        return value


def _strip_pattern(text: str, operation: str, pattern: str) -> str:
    """Removes the shortest (`#`, `%`) or longest (`##`, `%%`) prefix (`#`) or suffix (`%`) that matches the glob."""
    from_start, lengths = operation[0] == "#", range(min(len(text), 4096) + 1)
    for length in reversed(lengths) if len(operation) == 2 else lengths:
        cut = length if from_start else len(text) - length
        if fnmatchcase(text[:cut] if from_start else text[cut:], pattern):
            return text[cut:] if from_start else text[:cut]
    return text


def _find_bracket_end(source: str, at: int) -> int:
    """Returns the index just past the bracket that closes the one at `at`."""
    depth, opener = 0, source[at]
    for end in range(at, len(source)):
        depth += (source[end] == opener) - (source[end] == _CLOSING_BRACKETS[opener])
        if not depth:
            return end + 1
    return len(source)


def _find_closing_quote(source: str, at: int) -> int:
    """Returns the index of the double quote that closes the one at `at`, skipping escapes and substitutions."""
    at += 1
    while at < len(source) and source[at] != '"':
        step = 2 if source[at] == "\\" else 1
        at = _find_bracket_end(source, at + 1) if source.startswith(("$(", "${"), at) else at + step
    return at


def _check_length(text: str) -> str:
    if len(text) > MAX_VALUE_LENGTH:
        raise ShardlineError(f"A value in the script grows past {MAX_VALUE_LENGTH:,} characters. Check the variables.")
    return text
