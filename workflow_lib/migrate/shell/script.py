"""Walks a script's statements, and gathers the commands that it would run and the files that it would write."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from workflow_lib.core.errors import ShardlineError
from workflow_lib.migrate.shell.words import Expander, is_unresolved

MOST_STATEMENTS, DEEPEST_CALLS = 20_000, 20
_COMPARISONS = {
    "=": "eq",
    "==": "eq",
    "!=": "ne",
    **{f"-{name}": name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


class Command(NamedTuple):
    line: int
    words: list[str]


class Remark(NamedTuple):
    """Something that only a running shell could decide."""

    line: int
    text: str
    why: str


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    exports: dict[str, tuple[int, str]] = field(default_factory=dict)
    files: dict[str, tuple[int, str]] = field(default_factory=dict)
    """What here-documents write, by path."""
    remarks: list[Remark] = field(default_factory=list)


def read_script(text: str, name: Path, known: dict[str, str]) -> Script:
    """`known` are the variables that SLURM would set."""
    walker = _Walker(name)
    walker.shell.variables |= known
    try:
        walker.walk_text(text, None)
    except RecursionError:
        raise ShardlineError(f"{name} nests too deeply. Give a script with the launch command alone.") from None
    return walker.script


class _Walker:
    def __init__(self, name: Path) -> None:
        self.script, self.shell = Script(), Expander()
        self._name, self._functions = name, dict[str, Node]()
        self._statements, self._calls = 0, 0
        self._outer_line: int | None = None

    def walk_text(self, text: str, line: int | None) -> None:
        root = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode(errors="replace")).root_node
        outer, self._outer_line = self._outer_line, line
        if root.has_error:
            raise ShardlineError(
                f"{self._name}:{self._line(_first_error(root))}: is not bash. Check it with `bash -n`."
            )
        self._walk(root)
        self._outer_line = outer

    def _walk(self, node: Node) -> None:
        self._statements += 1
        if self._statements > MOST_STATEMENTS:
            raise ShardlineError(f"{self._name} has over {MOST_STATEMENTS:,} steps. Give the launch command alone.")
        handlers = {
            "variable_assignment": self._assign,
            "declaration_command": self._declare,
            "command": self._command,
            "redirected_statement": self._redirected,
            "if_statement": self._choose,
            "case_statement": self._match,
            "list": self._chain,
            "for_statement": self._loop,
        }
        if node.type == "function_definition":
            self._functions[_text(node.named_children[0])] = node.named_children[-1]
        elif node.type in handlers:
            handlers[node.type](node)
        elif node.type not in ("comment", "test_command"):
            for child in node.named_children:
                self._walk(child)

    def _assign(self, node: Node) -> str:
        name, value = _text(node.named_children[0]), node.child_by_field_name("value")
        before = self.shell.variables.get(name) if any(child.type == "+=" for child in node.children) else None
        if value and value.type == "array":
            members = (child for child in value.named_children if child.type != "comment")
            self.shell.variables[name] = [
                *(before or ()),
                *(w for each in members for w in self.shell.words(_text(each))),
            ]
        else:
            self.shell.variables[name] = self.shell.text(
                f"${name}" * bool(before) + f'""{_text(value) if value else ""}'
            )
        return name

    def _declare(self, node: Node) -> None:
        for child in node.named_children:
            name = self._assign(child) if child.type == "variable_assignment" else _text(child)
            if node.children[0].type == "export" and name in self.shell.variables:
                self.script.exports[name] = (self._line(child), str(self.shell.variables[name]))

    def _command(self, node: Node, more: tuple[Node, ...] = ()) -> None:
        parts = [
            child for child in [*node.named_children, *more] if "redirect" not in child.type and child.type != "comment"
        ]
        words = [word for part in parts if part.type != "variable_assignment" for word in self.shell.words(_text(part))]
        for part in (part for part in parts if part.type == "variable_assignment"):
            name = self._assign(part)
            self.script.exports[name] = (self._line(part), str(self.shell.variables[name]))
        inner = next(
            (at for at in range(1, len(words) - 1) if words[at] == "-c" and words[at - 1].endswith("sh")), None
        )
        if words[:1] == ["let"]:
            for name, _, expression in (word.partition("=") for word in words[1:]):
                self.shell.variables[name] = self.shell.text(f"$(({expression}))")
        elif words and words[0] in self._functions and self._calls < DEEPEST_CALLS:
            self._calls += 1
            self.shell.variables |= {str(number): word for number, word in enumerate(words)}
            self._walk(self._functions[words[0]])
            self._calls -= 1
        elif inner or words[:1] == ["eval"]:
            first = len(self.script.commands)
            self.walk_text(words[inner + 1] if inner else " ".join(words[1:]), self._line(node))
            before = words[: inner - 1] if inner else []
            self.script.commands[first:] = [
                Command(line, [*before, *own]) for line, own in self.script.commands[first:]
            ]
        elif words:
            self.script.commands.append(Command(self._line(node), words))

    def _redirected(self, node: Node) -> None:
        body, *redirects = node.named_children
        inner = [child for each in redirects for child in each.named_children]
        targets = [each for each in [*redirects, *inner] if each.type == "file_redirect"]
        document = {child.type: child for child in inner}
        if "heredoc_body" in document and targets:
            text = _text(document["heredoc_body"])
            is_literal = re.search(r"['\"\\]", _text(document["heredoc_start"]))
            path = self.shell.text(_text(targets[0].named_children[-1]))
            self.script.files[path] = (self._line(node), text if is_literal else self.shell.quoted(text, "$`\\"))
        elif body.type == "command":  # arguments may follow a redirection
            self._command(
                body, tuple(word for each in targets for word in each.children_by_field_name("destination")[1:])
            )
        else:
            self._walk(body)

    def _choose(self, node: Node) -> None:
        """Also for `elif`. Where the answer is not known, the first branch is taken."""
        split = next(at for at, child in enumerate(node.children) if child.type == "then")
        tests, rest = ([c for c in part if c.is_named] for part in (node.children[:split], node.children[split:]))
        others = [child for child in rest if child.type in ("elif_clause", "else_clause")]
        if self._holds(tests[0], node):
            for child in (child for child in rest if child not in others):
                self._walk(child)
            return
        for other in others:
            if other.type == "else_clause" or self._holds(other.named_children[0], other):
                for child in other.named_children[other.type == "elif_clause" :]:
                    self._walk(child)
                return

    def _chain(self, node: Node) -> None:
        first, *_, last = (child for child in node.named_children if child.type != "comment")
        self._walk(first)
        on_success = any(child.type == "&&" for child in node.children)
        if (self._holds(first, node) if first.type == "test_command" else True) == on_success:
            self._walk(last)

    def _match(self, node: Node) -> None:
        subject = self.shell.text(_text(node.named_children[0]))
        items = [child for child in node.named_children if child.type == "case_item"]
        if is_unresolved(subject):
            self._remark(node, "its value is not known, so the first case was taken")
        for item in items:
            patterns = item.children_by_field_name("value")
            if is_unresolved(subject) or any(fnmatchcase(subject, self.shell.text(_text(each))) for each in patterns):
                for child in (child for child in item.named_children if child not in patterns):
                    self._walk(child)
                return

    def _loop(self, node: Node) -> None:
        values = [word for child in node.children_by_field_name("value") for word in self.shell.words(_text(child))]
        self.shell.variables |= {_text(node.named_children[0]): values[0]} if values else {}
        self._remark(node, "only its first pass was read. For the others, give the run a `sweep`")
        self._walk(node.named_children[-1])

    def _holds(self, test: Node, statement: Node) -> bool:
        words = [self.shell.text(word) for word in re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", _text(test))[1:-1]]
        is_negated = words[:1] == ["!"]
        match words[is_negated:] if test.type == "test_command" else None:
            case [("-z" | "-n") as flag, value] if not is_unresolved(value) or re.fullmatch(r"\$\{?\w+\}?", value):
                return ((not value or is_unresolved(value)) == (flag == "-z")) != is_negated
            case [left, sign, right] if sign in _COMPARISONS and not is_unresolved(left + right):
                numbers = sign.startswith("-") and all(re.fullmatch(r"-?\d{1,18}", each) for each in (left, right))
                sides = (int(left), int(right)) if numbers else (left, right)
                return bool(getattr(sides[0], f"__{_COMPARISONS[sign]}__")(sides[1])) != is_negated
        if re.search(r"\w=|--\w", _text(statement).removeprefix(_text(test))):
            self._remark(statement, "only a running shell could answer this, so it was taken as true")
        return True

    def _remark(self, node: Node, why: str) -> None:
        self.script.remarks.append(Remark(self._line(node), _text(node).splitlines()[0][:60], why))

    def _line(self, node: Node) -> int:
        return self._outer_line or node.start_point.row + 1


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _first_error(node: Node) -> Node:
    return next((_first_error(child) for child in node.children if child.has_error), node)
