"""Walks a script's statements, and gathers the commands that it would run and the files that it would write."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from workflow_lib.core.errors import ShardlineError
from workflow_lib.migrate.shell.expansion import ShellExpander, has_unresolved_expansion

MAX_STATEMENTS, MAX_CALL_DEPTH = 20_000, 20
_COMPARISONS = {
    "=": "eq",
    "==": "eq",
    "!=": "ne",
    **{f"-{name}": name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


class ShellCommand(NamedTuple):
    line: int
    words: list[str]


class UnresolvedStatement(NamedTuple):
    """Something that only a running shell could decide."""

    line: int
    text: str
    why: str


@dataclass
class ParsedScript:
    commands: list[ShellCommand] = field(default_factory=list)
    exports: dict[str, tuple[int, str]] = field(default_factory=dict)
    heredoc_files: dict[str, tuple[int, str]] = field(default_factory=dict)
    """What here-documents write, by path."""
    unresolved: list[UnresolvedStatement] = field(default_factory=list)


def parse_script(text: str, path: Path, variables: dict[str, str]) -> ParsedScript:
    """`known` are the variables that SLURM would set."""
    walker = _ScriptVisitor(path)
    walker.expander.variables |= variables
    try:
        walker.visit_text(text, None)
    except RecursionError:
        raise ShardlineError(f"{path} nests too deeply. Give a script with the launch command alone.") from None
    return walker.script


class _ScriptVisitor:
    def __init__(self, name: Path) -> None:
        self.script, self.expander = ParsedScript(), ShellExpander()
        self._path, self._functions = name, dict[str, Node]()
        self._num_statements, self._call_depth = 0, 0
        self._outer_line: int | None = None

    def visit_text(self, text: str, line: int | None) -> None:
        root = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode(errors="replace")).root_node
        outer, self._outer_line = self._outer_line, line
        if root.has_error:
            raise ShardlineError(
                f"{self._path}:{self._line_number(_find_first_error(root))}: is not bash. Check it with `bash -n`."
            )
        self._visit(root)
        self._outer_line = outer

    def _visit(self, node: Node) -> None:
        self._num_statements += 1
        if self._num_statements > MAX_STATEMENTS:
            raise ShardlineError(f"{self._path} has over {MAX_STATEMENTS:,} steps. Give the launch command alone.")
        handlers = {
            "variable_assignment": self._visit_assignment,
            "declaration_command": self._visit_declaration,
            "command": self._visit_command,
            "redirected_statement": self._visit_redirection,
            "if_statement": self._visit_if,
            "case_statement": self._visit_case,
            "list": self._visit_and_or_list,
            "for_statement": self._visit_for,
        }
        if node.type == "function_definition":
            self._functions[_node_text(node.named_children[0])] = node.named_children[-1]
        elif node.type in handlers:
            handlers[node.type](node)
        elif node.type not in ("comment", "test_command"):
            for child in node.named_children:
                self._visit(child)

    def _visit_assignment(self, node: Node) -> str:
        name, value = _node_text(node.named_children[0]), node.child_by_field_name("value")
        before = self.expander.variables.get(name) if any(child.type == "+=" for child in node.children) else None
        if value and value.type == "array":
            members = (child for child in value.named_children if child.type != "comment")
            self.expander.variables[name] = [
                *(before or ()),
                *(w for each in members for w in self.expander.expand_words(_node_text(each))),
            ]
        else:
            self.expander.variables[name] = self.expander.expand_text(
                f"${name}" * bool(before) + f'""{_node_text(value) if value else ""}'
            )
        return name

    def _visit_declaration(self, node: Node) -> None:
        for child in node.named_children:
            name = self._visit_assignment(child) if child.type == "variable_assignment" else _node_text(child)
            if node.children[0].type == "export" and name in self.expander.variables:
                self.script.exports[name] = (self._line_number(child), str(self.expander.variables[name]))

    def _visit_command(self, node: Node, more: tuple[Node, ...] = ()) -> None:
        parts = [
            child for child in [*node.named_children, *more] if "redirect" not in child.type and child.type != "comment"
        ]
        words = [
            word
            for part in parts
            if part.type != "variable_assignment"
            for word in self.expander.expand_words(_node_text(part))
        ]
        for part in (part for part in parts if part.type == "variable_assignment"):
            name = self._visit_assignment(part)
            self.script.exports[name] = (self._line_number(part), str(self.expander.variables[name]))
        inner = next(
            (at for at in range(1, len(words) - 1) if words[at] == "-c" and words[at - 1].endswith("sh")), None
        )
        if words[:1] == ["let"]:
            for name, _, expression in (word.partition("=") for word in words[1:]):
                self.expander.variables[name] = self.expander.expand_text(f"$(({expression}))")
        elif words and words[0] in self._functions and self._call_depth < MAX_CALL_DEPTH:
            self._call_depth += 1
            self.expander.variables |= {str(number): word for number, word in enumerate(words)}
            self._visit(self._functions[words[0]])
            self._call_depth -= 1
        elif inner or words[:1] == ["eval"]:
            first = len(self.script.commands)
            self.visit_text(words[inner + 1] if inner else " ".join(words[1:]), self._line_number(node))
            before = words[: inner - 1] if inner else []
            self.script.commands[first:] = [
                ShellCommand(line, [*before, *own]) for line, own in self.script.commands[first:]
            ]
        elif words:
            self.script.commands.append(ShellCommand(self._line_number(node), words))

    def _visit_redirection(self, node: Node) -> None:
        body, *redirects = node.named_children
        inner = [child for each in redirects for child in each.named_children]
        targets = [each for each in [*redirects, *inner] if each.type == "file_redirect"]
        document = {child.type: child for child in inner}
        if "heredoc_body" in document and targets:
            text = _node_text(document["heredoc_body"])
            is_literal = re.search(r"['\"\\]", _node_text(document["heredoc_start"]))
            path = self.expander.expand_text(_node_text(targets[0].named_children[-1]))
            self.script.heredoc_files[path] = (
                self._line_number(node),
                text if is_literal else self.expander.expand_quoted(text, "$`\\"),
            )
        elif body.type == "command":  # arguments may follow a redirection
            self._visit_command(
                body, tuple(word for each in targets for word in each.children_by_field_name("destination")[1:])
            )
        else:
            self._visit(body)

    def _visit_if(self, node: Node) -> None:
        """Also for `elif`. Where the answer is not known, the first branch is taken."""
        split = next(at for at, child in enumerate(node.children) if child.type == "then")
        tests, rest = ([c for c in part if c.is_named] for part in (node.children[:split], node.children[split:]))
        others = [child for child in rest if child.type in ("elif_clause", "else_clause")]
        if self._evaluate_condition(tests[0], node):
            for child in (child for child in rest if child not in others):
                self._visit(child)
            return
        for other in others:
            if other.type == "else_clause" or self._evaluate_condition(other.named_children[0], other):
                for child in other.named_children[other.type == "elif_clause" :]:
                    self._visit(child)
                return

    def _visit_and_or_list(self, node: Node) -> None:
        first, *_, last = (child for child in node.named_children if child.type != "comment")
        self._visit(first)
        on_success = any(child.type == "&&" for child in node.children)
        if (self._evaluate_condition(first, node) if first.type == "test_command" else True) == on_success:
            self._visit(last)

    def _visit_case(self, node: Node) -> None:
        subject = self.expander.expand_text(_node_text(node.named_children[0]))
        items = [child for child in node.named_children if child.type == "case_item"]
        if has_unresolved_expansion(subject):
            self._record_unresolved(node, "its value is not known, so the first case was taken")
        for item in items:
            patterns = item.children_by_field_name("value")
            if has_unresolved_expansion(subject) or any(
                fnmatchcase(subject, self.expander.expand_text(_node_text(each))) for each in patterns
            ):
                for child in (child for child in item.named_children if child not in patterns):
                    self._visit(child)
                return

    def _visit_for(self, node: Node) -> None:
        values = [
            word
            for child in node.children_by_field_name("value")
            for word in self.expander.expand_words(_node_text(child))
        ]
        self.expander.variables |= {_node_text(node.named_children[0]): values[0]} if values else {}
        self._record_unresolved(node, "only its first pass was read. For the others, give the run a `sweep`")
        self._visit(node.named_children[-1])

    def _evaluate_condition(self, test: Node, statement: Node) -> bool:
        words = [
            self.expander.expand_text(word)
            for word in re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", _node_text(test))[1:-1]
        ]
        is_negated = words[:1] == ["!"]
        match words[is_negated:] if test.type == "test_command" else None:
            case [("-z" | "-n") as flag, value] if not has_unresolved_expansion(value) or re.fullmatch(
                r"\$\{?\w+\}?", value
            ):
                return ((not value or has_unresolved_expansion(value)) == (flag == "-z")) != is_negated
            case [left, sign, right] if sign in _COMPARISONS and not has_unresolved_expansion(left + right):
                numbers = sign.startswith("-") and all(re.fullmatch(r"-?\d{1,18}", each) for each in (left, right))
                sides = (int(left), int(right)) if numbers else (left, right)
                return bool(getattr(sides[0], f"__{_COMPARISONS[sign]}__")(sides[1])) != is_negated
        if re.search(r"\w=|--\w", _node_text(statement).removeprefix(_node_text(test))):
            self._record_unresolved(statement, "only a running shell could answer this, so it was taken as true")
        return True

    def _record_unresolved(self, node: Node, why: str) -> None:
        self.script.unresolved.append(
            UnresolvedStatement(self._line_number(node), _node_text(node).splitlines()[0][:60], why)
        )

    def _line_number(self, node: Node) -> int:
        return self._outer_line or node.start_point.row + 1


def _node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _find_first_error(node: Node) -> Node:
    return next((_find_first_error(child) for child in node.children if child.has_error), node)
