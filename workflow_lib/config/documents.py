"""Reads YAML as people mean it, and remembers the line of every key."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import yaml

from workflow_lib.config.problems import ConfigError, Keys, Problem
from workflow_lib.core import limits
from workflow_lib.core.nested import merge_into

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9][0-9_]*\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,3})?",
    "merge": r"<<",
}


_UNREADABLE = (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError, TypeError)
"""PyYAML lets the last three through for a value that does not fit its tag, such as `!!bool x`."""


class _TooManyValues(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `1e-4` is a number, while `off`, `no`, `010` and `12:00:00` are text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + kind, re.compile(f"^(?:{pattern})$")) for kind, pattern in _SCALARS.items()]
    }
    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stops early, since each value and its key take about a kilobyte here."""
        self._nodes += 1
        if self._nodes > 2 * limits.CONFIG_VALUES:
            raise _TooManyValues
        return super().compose_node(parent, index)


@dataclass
class Document:
    content: dict[str, Any] = field(default_factory=dict)
    places: dict[Keys, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    """Keys that are given twice."""
    values: int = 0

    def place(self, keys: Keys) -> str | None:
        """The file and line of a key, or else of the nearest block around it."""
        return next((self.places[keys[:n]] for n in range(len(keys), -1, -1) if keys[:n] in self.places), None)

    def merge(self, other: "Document") -> None:
        merge_into(self.content, other.content)
        self.places |= other.places
        self.problems += other.problems

    def under(self, key: str) -> "Document":
        places = {(key, *keys): place for keys, place in self.places.items()}
        return Document({key: self.content}, places, self.problems)


def read_value(text: str) -> Any:
    """As it would be read after a key."""
    try:
        return _Loader(text).get_single_data()
    except _UNREADABLE:
        return text


def read_document(path: Path) -> Document:
    document = Document(places={(): str(path)})
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise _unreadable(str(path), f"has more than {limits.CONFIG_BYTES:,} bytes. Is it a config, and not data?")
    try:
        loader = _Loader(path.read_bytes())
        if root := loader.get_single_node():
            _index(root, (), path, document)
            document.content = loader.construct_document(root)
    except _TooManyValues:
        raise _unreadable(
            str(path), f"has more than {limits.CONFIG_VALUES:,} values. Is it a config, and not data?"
        ) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        began = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        fix = "Indent with spaces, not tabs" if "'\\t'" in str(error.problem) else "Check its indentation and quotes"
        place = f"{path}:{mark.line + 1 if mark else 1}"
        raise _unreadable(place, f"is not YAML: {error.problem}{began}. {fix}.") from None
    except _UNREADABLE as error:
        reason = str(error).splitlines()[0]
        raise _unreadable(str(path), f"cannot be read as YAML ({reason}). Save it as plain UTF-8 text.") from None
    if not isinstance(document.content, dict):
        raise _unreadable(str(path), "must hold keys and values. Start it with `datasets:`.")
    return document


def _unreadable(place: str, why: str) -> ConfigError:
    return ConfigError([Problem("layering", (), why, place)])


def _index(node: yaml.Node, keys: Keys, path: Path, document: Document) -> None:
    places, seen = document.places, set[Keys]()
    document.values += 1
    if len(keys) > limits.NESTING or document.values > limits.CONFIG_VALUES:
        most = f"{limits.CONFIG_VALUES:,} values or {limits.NESTING} levels"
        raise _unreadable(places[keys], f"takes the config past {most}. Look for aliases that hold each other.")
    if isinstance(node, yaml.SequenceNode):
        for number, item in enumerate(node.value):
            places[*keys, str(number)] = f"{path}:{item.start_mark.line + 1}"
            _index(item, (*keys, str(number)), path, document)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            here, place = (*keys, str(key.value)), f"{path}:{key.start_mark.line + 1}"
            if here in seen:
                why = f"is given twice, first at {places[here]}. Keep one."
                document.problems.append(Problem("layering", here, why, place))
            seen.add(here)
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"  # a run may be called 2024
            places[here] = place
            _index(value, here, path, document)
