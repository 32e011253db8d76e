"""Lists every setting of the settings classes, for `shardline options`, the reference and hints on misplaced keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from workflow_lib.config.problems import KeyPath
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.config.schema import DERIVED, Config
from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import Settings
from workflow_lib.formats.base import FORMATS, DatasetSettings
from workflow_lib.tasks.base import TASKS, TaskSettings
from workflow_lib.training.engines.base import ENGINES, ParallelSettings

REGISTRIES: dict[type[Settings], Registry[Any]] = {
    DatasetSettings: FORMATS,
    TaskSettings: TASKS,
    ParallelSettings: ENGINES,
}
"""Maps each settings class that has named variants to the registry of those variants."""
OPTION_GROUPS = {
    "project": ("", "sweep"),
    "data": ("datasets", "groups", "mirror", "data", "staging"),
    "model": ("model", "task"),
    "batching": ("batching",),
    "optimizer": ("training",),
    "checkpoint": ("checkpoint", "validation"),
    "parallel": ("parallel", "watchdog"),
    "cluster": ("cluster", "resources"),
}
"""Maps each group of `shardline options` to the config blocks that the group shows.

A block is named by its key at the top level or in a run. `project` also gets every setting that no group lists.
"""
_TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text", Any: "any"}


@dataclass(frozen=True)
class ConfigOption:
    """Describes one setting: its place in the config, its type, its default and its meaning."""

    block: str
    """The dotted path of the setting's block, such as `runs.NAME.training`. It is empty for a top-level setting."""
    name: str
    """The key within `block`. It is dotted for a setting in a sub-block that belongs to a format, task or engine."""
    field_info: FieldInfo
    applies_to: list[str] = field(default_factory=list)
    """The formats, tasks or engines that have this setting. It is empty if all of them do."""
    is_built_in: bool = True
    """False for a setting that a plugin adds."""

    @property
    def key(self) -> str:
        """Returns the setting's full dotted key."""
        return f"{self.block}.{self.name}".lstrip(".")

    @property
    def group(self) -> str:
        """Returns the name of the entry in `OPTION_GROUPS` that the setting belongs to."""
        top = self.key.removeprefix("runs.NAME.").partition(".")[0]
        return next((group for group, blocks in OPTION_GROUPS.items() if top in blocks), "project")

    @property
    def default(self) -> Any:
        """Returns the default value, or None for a required setting."""
        return None if self.field_info.is_required() else self.field_info.get_default(call_default_factory=True)

    @property
    def description(self) -> str:
        """Returns the field's docstring as one line."""
        return " ".join(str(self.field_info.description or "").split())

    def to_json(self) -> dict[str, Any]:
        """Returns the setting's entry in `shardline options --json`."""
        facts = {"type": format_type(self.field_info.annotation), "default": self.default, "meaning": self.description}
        required = self.field_info.is_required()
        return {"key": self.key, "group": self.group, **facts, "required": required, "for": self.applies_to}


def list_options() -> list[ConfigOption]:
    """Lists every setting of the config, including those of the plugins that have been imported."""
    blocks: dict[str, type[Settings]] = {"": Config, "datasets.NAME": DatasetSettings, "runs.NAME": RunSettings}
    return [option for path, block in blocks.items() for option in _iter_options(path, block)]


def find_valid_key_paths(keys: KeyPath) -> list[str]:
    """Returns up to three dotted paths at which a misplaced key is valid, preferring its own run or dataset."""
    scope = keys[0] if len(keys) > 2 and keys[0] in ("runs", "datasets") else ""
    paths = {tuple(option.key.split(".")) for option in list_options()}
    valid = sorted({path[: depth + 1] for path in paths for depth, name in enumerate(path) if name == keys[-1]})
    near = [path for path in valid if path[0] == scope and len(path) > 2]
    dotted = (".".join(path).replace("NAME", keys[1] if near else "NAME") for path in near or valid)
    return [path for path in dotted if path != ".".join(keys)][:3]


def user_fields(block: type[Settings]) -> dict[str, FieldInfo]:
    """Returns the fields that users may write, which leaves out the `DERIVED` ones that loading fills in."""
    return {name: info for name, info in block.model_fields.items() if DERIVED not in info.metadata}


def literal_choices(annotation: Any) -> list[Any]:
    """Returns the values of every `Literal` inside a type annotation."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in literal_choices(part)]


def format_type(annotation: Any) -> str:
    """Describes a type annotation in a user's words, such as "list of integer"."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return format_type(parts[0])
    if origin is Literal:
        return " or ".join(map(str, parts))
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(format_type(part) for part in parts if part is not type(None)))
    if origin in (list, tuple):
        return f"list of {format_type(parts[0])}"
    return _TYPE_NAMES.get(annotation, "block")


def _iter_options(path: str, block: type[Settings]) -> Iterator[ConfigOption]:
    fields = user_fields(block)
    nested = {name: inner for name, info in fields.items() if (inner := _nested_settings_class(info))}
    yield from (ConfigOption(path, name, info) for name, info in fields.items() if name not in nested)
    if block in REGISTRIES:
        yield from _iter_registry_options(path, block)
    for name, inner in nested.items():
        yield from _iter_options(f"{path}.{name}".lstrip("."), inner)


def _iter_registry_options(path: str, block: type[Settings]) -> Iterator[ConfigOption]:
    """Yields each setting that only some entries of a registry have, once, with the names of those entries."""
    options: dict[object, ConfigOption] = {}
    for owner, entry in sorted(REGISTRIES[block].entries().items()):
        is_built_in = entry.__module__.startswith("workflow_lib.")
        for key, info in entry.model_fields.items():
            inner = _nested_settings_class(info)
            flat = {f"{key}.{sub}": leaf for sub, leaf in inner.model_fields.items()} if inner else {key: info}
            for name, leaf in flat.items() if key not in block.model_fields else ():
                option = ConfigOption(path, name, leaf, is_built_in=is_built_in)
                options.setdefault((name, leaf.description, is_built_in), option).applies_to.append(owner)
    yield from options.values()


def _nested_settings_class(info: FieldInfo) -> type[Settings] | None:
    kinds = [info.annotation, *(get_args(info.annotation) if type(None) in get_args(info.annotation) else ())]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)
