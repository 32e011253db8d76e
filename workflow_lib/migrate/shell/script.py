"""Walks a bash script's statements, and collects the commands that it would run and the files that it would write."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from workflow_lib.core.errors import ShardlineError
from workflow_lib.migrate.shell.expansion import ShellExpander, has_unresolved_expansion

# These limits end a script that recurses forever. A script that visits more than `MAX_STATEMENTS` syntax nodes is
# refused, and a function call nested deeper than `MAX_CALL_DEPTH` is recorded as a plain command.
MAX_STATEMENTS, MAX_CALL_DEPTH = 20_000, 20
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
_COMPARISONS |= {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class ShellCommand(NamedTuple):
    """Holds a command that the script would run: its line number, and its program and arguments after expansion."""

    line: int
    words: list[str]


class UnresolvedStatement(NamedTuple):
    """Describes a loop or branch that could not be followed exactly. `why` says what was assumed instead."""

    line: int
    text: str
    """The start of the statement's first line."""
    why: str


@dataclass
class ParsedScript:
    """Holds what a script would do if it were run."""

    commands: list[ShellCommand] = field(default_factory=list)
    exports: dict[str, tuple[int, str]] = field(default_factory=dict)
    """Maps each environment variable that the script sets to its line number and value."""
    heredoc_files: dict[str, tuple[int, str]] = field(default_factory=dict)
    """Maps the path of each file that a here-document writes to its line number and text."""
    unresolved: list[UnresolvedStatement] = field(default_factory=list)


def parse_script(text: str, path: Path, variables: dict[str, str]) -> ParsedScript:
    """Interprets the script `text` without running anything. Raises `ShardlineError` if the text is not valid bash.

    `variables` are set at the start, such as those that SLURM would set. `path` is used only in messages.
    """
    visitor = _ScriptVisitor(path)
    visitor.expander.variables |= variables
    try:
        visitor.visit_text(text, None)
    except RecursionError:
        raise ShardlineError(f"{path} nests too deeply. Give a script with the launch command alone.") from None
    return visitor.script


class _ScriptVisitor:
    """Follows tree-sitter's syntax tree in execution order, and fills in `script`."""

    def __init__(self, path: Path) -> None:
        self.script, self.expander = ParsedScript(), ShellExpander()
        self._path, self._functions = path, dict[str, Node]()
        self._num_statements, self._call_depth = 0, 0
        self._outer_line: int | None = None

    def visit_text(self, text: str, line: int | None) -> None:
        """Parses and visits bash code. For the code inside `eval` or `bash -c`, `line` is that command's line."""
        root = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode(errors="replace")).root_node
        outer_line, self._outer_line = self._outer_line, line
        if root.has_error:
            location = f"{self._path}:{self._line_number(_find_first_error(root))}"
            raise ShardlineError(f"{location}: is not bash. Check the script with `bash -n`.")
        self._visit(root)
        self._outer_line = outer_line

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
        """Applies `name=value` or `name+=value`, and returns the name."""
        name, value = _node_text(node.named_children[0]), node.child_by_field_name("value")
        previous = self.expander.variables.get(name) if any(child.type == "+=" for child in node.children) else None
        if value and value.type == "array":
            self.expander.variables[name] = [*(previous or ()), *self._expand_nodes(value.named_children)]
        else:
            start = f'${name}""' if previous else ""  # the quotes end the variable's name
            self.expander.variables[name] = self.expander.expand_text(start + (_node_text(value) if value else ""))
        return name

    def _visit_declaration(self, node: Node) -> None:
        for child in node.named_children:
            name = self._visit_assignment(child) if child.type == "variable_assignment" else _node_text(child)
            if node.children[0].type == "export" and name in self.expander.variables:
                self.script.exports[name] = (self._line_number(child), str(self.expander.variables[name]))

    def _visit_command(self, node: Node, extra_arguments: Sequence[Node] = ()) -> None:
        """Records a command, or follows it if it is a function, `eval`, `bash -c`, `let`, `shift` or `set --`."""
        expander, commands = self.expander, self.script.commands
        parts = [child for child in [*node.named_children, *extra_arguments] if "redirect" not in child.type]
        words = self._expand_nodes(part for part in parts if part.type != "variable_assignment")
        for part in (part for part in parts if part.type == "variable_assignment"):
            name = self._visit_assignment(part)
            self.script.exports[name] = (self._line_number(part), str(expander.variables[name]))
        shells = (i for i, word in enumerate(words[:-2]) if word.rpartition("/")[2] in ("sh", "bash", "dash", "zsh"))
        shell_at = next((i for i in shells if words[i + 1] == "-c"), None)
        match words:
            case ["let", *assignments]:
                for name, _, expression in (word.partition("=") for word in assignments):
                    expander.variables[name] = expander.expand_text(f"$(({expression}))")
            case [function, *arguments] if function in self._functions and self._call_depth < MAX_CALL_DEPTH:
                self._call_depth += 1
                outer_arguments, expander.arguments = expander.arguments, arguments
                self._visit(self._functions[function])
                expander.arguments = outer_arguments
                self._call_depth -= 1
            case _ if shell_at is not None:  # WRAPPER... bash -c CODE NAME ARGUMENTS...
                first = len(commands)
                outer_arguments, expander.arguments = expander.arguments, words[shell_at + 4 :]
                self.visit_text(words[shell_at + 2], self._line_number(node))
                expander.arguments = outer_arguments
                commands[first:] = [ShellCommand(line, words[:shell_at] + inner) for line, inner in commands[first:]]
            case ["eval", *code]:
                self.visit_text(" ".join(code), self._line_number(node))
            case ["shift", *count] if expander.arguments:
                expander.arguments = expander.arguments[expander.evaluate_arithmetic("".join(count) or "1") :]
            case ["set", "--", *arguments]:
                expander.arguments = arguments
            case [_, *_]:
                commands.append(ShellCommand(self._line_number(node), words))

    def _visit_redirection(self, node: Node) -> None:
        body, *redirects = node.named_children
        children = [child for redirect in redirects for child in redirect.named_children]
        targets = [child for child in [*redirects, *children] if child.type == "file_redirect"]
        by_type = {child.type: child for child in children}
        if "heredoc_body" in by_type and targets:
            path = self.expander.expand_text(_node_text(targets[0].named_children[-1]))
            text = _node_text(by_type["heredoc_body"])
            if not re.search(r"['\"\\]", _node_text(by_type["heredoc_start"])):  # a quoted delimiter stops expansion
                text = self.expander.expand_quoted(text, "$`\\")
            self.script.heredoc_files[path] = (self._line_number(node), text)
        elif body.type == "command":  # arguments may follow a redirection
            arguments = [word for target in targets for word in target.children_by_field_name("destination")[1:]]
            self._visit_command(body, arguments)
        else:
            self._visit(body)

    def _visit_if(self, node: Node) -> None:
        """Visits the first branch whose condition is true or unknown."""
        then_at = next(at for at, child in enumerate(node.children) if child.type == "then")
        test = next(child for child in node.children[:then_at] if child.is_named)
        rest = [child for child in node.children[then_at:] if child.is_named]
        clauses = [child for child in rest if child.type in ("elif_clause", "else_clause")]
        if self._evaluate_condition(test, node):
            for child in (child for child in rest if child not in clauses):
                self._visit(child)
            return
        for clause in clauses:
            is_else = clause.type == "else_clause"
            if is_else or self._evaluate_condition(clause.named_children[0], clause):
                for child in clause.named_children if is_else else clause.named_children[1:]:
                    self._visit(child)
                return

    def _visit_and_or_list(self, node: Node) -> None:
        """Visits `a && b` or `a || b`. Any command but a test is assumed to succeed."""
        first, *_, last = (child for child in node.named_children if child.type != "comment")
        self._visit(first)
        succeeds = first.type != "test_command" or self._evaluate_condition(first, node)
        if succeeds == any(child.type == "&&" for child in node.children):
            self._visit(last)

    def _visit_case(self, node: Node) -> None:
        subject = self.expander.expand_text(_node_text(node.named_children[0]))
        if is_unknown := has_unresolved_expansion(subject):
            self._record_unresolved(node, "the value is not known, so the first case was taken")
        for item in (child for child in node.named_children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            if is_unknown or any(fnmatchcase(subject, self.expander.expand_text(_node_text(p))) for p in patterns):
                for child in (child for child in item.named_children if child not in patterns):
                    self._visit(child)
                return

    def _visit_for(self, node: Node) -> None:
        if values := self._expand_nodes(node.children_by_field_name("value")):
            self.expander.variables[_node_text(node.named_children[0])] = values[0]
        self._record_unresolved(node, "only the loop's first pass was read. For the others, give the run a `sweep`")
        self._visit(node.named_children[-1])

    def _evaluate_condition(self, test: Node, statement: Node) -> bool:
        """Evaluates `-z`, `-n` and comparisons of known values. Any other condition is taken as true."""
        tokens = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", _node_text(test))[1:-1]
        words = [self.expander.expand_text(token) for token in tokens]
        is_negated = words[:1] == ["!"]
        operands = words[1:] if is_negated else words
        match operands if test.type == "test_command" else None:
            case [("-z" | "-n") as flag, value]:
                is_unset = bool(re.fullmatch(r"\$\{?\w+\}?", value))  # a variable that the script never sets
                if is_unset or not has_unresolved_expansion(value):
                    return ((is_unset or not value) == (flag == "-z")) != is_negated
            case [left, sign, right] if sign in _COMPARISONS and not has_unresolved_expansion(left + right):
                is_numeric = sign.startswith("-") and all(re.fullmatch(r"-?\d{1,18}", side) for side in (left, right))
                compare = _COMPARISONS[sign]
                return (compare(int(left), int(right)) if is_numeric else compare(left, right)) != is_negated
        # The guess is reported only if the statement assigns a variable or passes a flag.
        if re.search(r"\w=|--\w", _node_text(statement).removeprefix(_node_text(test))):
            self._record_unresolved(statement, "only a running shell could test the condition, so true was assumed")
        return True

    def _expand_nodes(self, nodes: Iterable[Node]) -> list[str]:
        texts = (_node_text(node) for node in nodes if node.type != "comment")
        return [word for text in texts for word in self.expander.expand_words(text)]

    def _record_unresolved(self, node: Node, why: str) -> None:
        first_line = _node_text(node).splitlines()[0][:60]
        self.script.unresolved.append(UnresolvedStatement(self._line_number(node), first_line, why))

    def _line_number(self, node: Node) -> int:
        return self._outer_line or node.start_point.row + 1


def _node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _find_first_error(node: Node) -> Node:
    return next((_find_first_error(child) for child in node.children if child.has_error), node)
