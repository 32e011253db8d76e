"""Writes docs/configuration.md from the settings classes: `make docs`."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from workflow_lib.config.schema import DERIVED, Config, RunSettings
from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import Settings
from workflow_lib.formats.base import FORMATS, DatasetSettings
from workflow_lib.tasks.base import TASKS, TaskSettings
from workflow_lib.training.engines.base import ENGINES, ParallelSettings

INTRODUCTION = """\
# Configuration

Shardline reads `config/config.yaml`. Files given with `--configfile` replace it, and are merged in order;
`snakemake --config results=other` sets a top-level key. Paths are relative to the working directory.
An unknown or repeated key is an error. Scalars follow YAML 1.2, so `1e-4` is a number and `off` is a word.

`make docs` generates this page from the settings classes.
"""

_REGISTRIES: dict[type[Settings], Registry[Any]] = {
    DatasetSettings: FORMATS,
    TaskSettings: TASKS,
    ParallelSettings: ENGINES,
}


def reference() -> str:
    sections = [
        *_sections("", Config),
        *_sections("datasets.NAME", DatasetSettings),
        *_sections("runs.NAME", RunSettings),
    ]
    return "\n".join([INTRODUCTION, *sections])


def _sections(path: str, block: type[Settings]) -> Iterator[str]:
    nested = {name: inner for name, field in block.model_fields.items() if (inner := _block_in(field))}
    written = {name: field for name, field in block.model_fields.items() if DERIVED not in field.metadata}
    if plain := {name: field for name, field in written.items() if name not in nested}:
        yield _table(f"## `{path}`" if path else "## Top level", plain)
    if block in _REGISTRIES:
        yield from _entry_sections(block)
    for name, inner in nested.items():
        yield from _sections(f"{path}.{name}".lstrip("."), inner)


def _entry_sections(block: type[Settings]) -> Iterator[str]:
    """Each key once, under all the entries that have it."""
    owners: dict[tuple[str, str | None], tuple[FieldInfo, list[str]]] = {}
    for name, entry in sorted(_REGISTRIES[block].entries().items()):
        for key, field in entry.model_fields.items():
            if key not in block.model_fields and entry.__module__.startswith("workflow_lib."):
                inner = _block_in(field)
                flat = {f"{key}.{sub}": each for sub, each in inner.model_fields.items()} if inner else {key: field}
                for path, each in flat.items():
                    owners.setdefault((path, each.description), (each, []))[1].append(f"`{name}`")
    tables: dict[str, dict[str, FieldInfo]] = {}
    for (path, _), (field, names) in owners.items():
        tables.setdefault(", ".join(names), {})[path] = field
    yield from (_table(f"### With {names}", fields) for names, fields in tables.items())


def _block_in(field: FieldInfo) -> type[Settings] | None:
    kinds = [field.annotation, *(get_args(field.annotation) if type(None) in get_args(field.annotation) else ())]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)


def _table(heading: str, fields: dict[str, FieldInfo]) -> str:
    rows = [f"| `{name}` | {_default(field)} | {_meaning(field)} |" for name, field in fields.items()]
    return "\n".join([heading, "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _meaning(field: FieldInfo) -> str:
    choices = [f"`{choice}`" for choice in _choices(field.annotation)]
    listed = f" One of {', '.join(choices)}." if len(choices) > 1 else ""
    return " ".join(f"{field.description}{listed}".split())


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


if __name__ == "__main__":
    print(reference(), end="")
