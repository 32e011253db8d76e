"""Reads YAML files with YAML 1.2's scalars, and records the line of every key."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import yaml

from workflow_lib.config.problems import ConfigError, ConfigProblem, KeyPath
from workflow_lib.core import limits
from workflow_lib.core.nested_dicts import deep_update

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9][0-9_]*\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,3})?",
    "merge": r"<<",
}


_YAML_ERRORS = (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError, TypeError)
"""PyYAML raises the last three for a value that does not fit its tag, such as `!!bool x`."""


class _TooManyValuesError(Exception):
    """Stops the parser once a file has more than `MAX_CONFIG_VALUES` values."""


class _Yaml12Loader(yaml.SafeLoader):
    """Resolves scalars as YAML 1.2 does: `1e-4` is a number, while `off`, `no`, `010` and `12:00:00` are text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + kind, re.compile(f"^(?:{pattern})$")) for kind, pattern in _SCALARS.items()]
    }
    _num_nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts nodes to stop early in a huge file, since each value and its key take about a kilobyte."""
        self._num_nodes += 1
        if self._num_nodes > 2 * limits.MAX_CONFIG_VALUES:
            raise _TooManyValuesError
        return super().compose_node(parent, index)


@dataclass
class ConfigDocument:
    """Holds a config as it was read from YAML, before validation, with the `file:line` of each key."""

    content: dict[str, Any] = field(default_factory=dict)
    locations: dict[KeyPath, str] = field(default_factory=dict)
    """Maps each key's path to its `file:line`, or to another origin such as `--config`. The empty path is the file."""
    problems: list[ConfigProblem] = field(default_factory=list)
    """The problems found while reading, which are keys that are given twice."""
    num_values: int = 0
    """The number of YAML values read from the file, with aliases expanded. It serves only to enforce the size limit."""

    def locate(self, keys: KeyPath) -> str | None:
        """Returns the `file:line` of a key, or else of the nearest block around that key."""
        return next((self.locations[keys[:n]] for n in range(len(keys), -1, -1) if keys[:n] in self.locations), None)

    def merge(self, other: "ConfigDocument") -> None:
        """Merges `other` into this document. Where both set a key, the value in `other` wins.

        Blocks are merged key by key, at every depth. A list is replaced as a whole.
        """
        deep_update(self.content, other.content)
        self.locations |= other.locations
        self.problems += other.problems

    def nest_under(self, key: str) -> "ConfigDocument":
        """Returns a document that has this document's content under the top-level `key`."""
        locations = {(key, *keys): location for keys, location in self.locations.items()}
        return ConfigDocument({key: self.content}, locations, self.problems)


def parse_yaml_value(text: str) -> Any:
    """Parses text as a YAML value, as for `--set KEY=VALUE`. Text that is not valid YAML is returned unchanged."""
    try:
        return _Yaml12Loader(text).get_single_data()
    except _YAML_ERRORS:
        return text


def read_document(path: Path) -> ConfigDocument:
    """Reads one YAML file. Raises `ConfigError` if the file is too large, is not YAML, or is not a mapping."""
    document = ConfigDocument(locations={(): str(path)})
    if path.stat().st_size > limits.MAX_CONFIG_BYTES:
        raise _file_error(str(path), f"has more than {limits.MAX_CONFIG_BYTES:,} bytes. Is it a config, and not data?")
    try:
        loader = _Yaml12Loader(path.read_bytes())
        if root := loader.get_single_node():
            _record_locations(root, (), path, document)
            document.content = loader.construct_document(root)
    except _TooManyValuesError:
        why = f"has more than {limits.MAX_CONFIG_VALUES:,} values. Is it a config, and not data?"
        raise _file_error(str(path), why) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        began = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        fix = "Indent with spaces, not tabs" if "'\\t'" in str(error.problem) else "Check its indentation and quotes"
        location = f"{path}:{mark.line + 1 if mark else 1}"
        raise _file_error(location, f"is not YAML: {error.problem}{began}. {fix}.") from None
    except _YAML_ERRORS as error:
        reason = str(error).splitlines()[0]
        raise _file_error(str(path), f"cannot be read as YAML ({reason}). Save it as plain UTF-8 text.") from None
    if not isinstance(document.content, dict):
        raise _file_error(str(path), "must hold keys and values. Start it with `datasets:`.")
    return document


def _file_error(location: str, why: str) -> ConfigError:
    return ConfigError([ConfigProblem("layering", (), why, location)])


def _record_locations(node: yaml.Node, keys: KeyPath, path: Path, document: ConfigDocument) -> None:
    """Records the line of every key below `node`, reports repeated keys, and enforces the size limits."""
    locations, seen = document.locations, set[KeyPath]()
    document.num_values += 1
    if len(keys) > limits.MAX_NESTING_DEPTH or document.num_values > limits.MAX_CONFIG_VALUES:
        limit = f"{limits.MAX_CONFIG_VALUES:,} values or {limits.MAX_NESTING_DEPTH} levels"
        raise _file_error(locations[keys], f"takes the config past {limit}. Look for aliases that hold each other.")
    if isinstance(node, yaml.SequenceNode):
        for number, item in enumerate(node.value):
            locations[*keys, str(number)] = f"{path}:{item.start_mark.line + 1}"
            _record_locations(item, (*keys, str(number)), path, document)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            child, location = (*keys, str(key.value)), f"{path}:{key.start_mark.line + 1}"
            if child in seen:
                why = f"is given twice, first at {locations[child]}. Keep one."
                document.problems.append(ConfigProblem("layering", child, why, location))
            seen.add(child)
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"  # a run may be called 2024
            locations[child] = location
            _record_locations(value, child, path, document)
