"""One name picks a settings class, and that class imports its heavy code late."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from workflow_lib.core.errors import suggest
from workflow_lib.core.settings import Settings, refuse

Base = TypeVar("Base", bound=Settings)
Entry = TypeVar("Entry", bound=type[Settings])


class Registry(Generic[Base]):
    """Built-in entries are the folders of `package`, so adding one touches no other file."""

    def __init__(self, package: str, key: str, default: str | None = None) -> None:
        self._package = package
        self.key = key
        self.default = default
        self._entries: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        def add(entry: Entry) -> Entry:
            if self._entries.setdefault(name, entry) is not entry:
                raise ValueError(f"The {self.key} '{name}' is registered twice.")
            return entry

        return add

    def entries(self) -> dict[str, type[Base]]:
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            if module.ispkg:
                importlib.import_module(f"{self._package}.{module.name}")
        return self._entries

    def parse(self, block: Any) -> Any:
        """A pydantic validator: the block as the settings class that it names."""
        block = {} if block is None else block
        if not isinstance(block, dict):
            return block
        entries = self.entries()
        name = block.get(self.key, self.default)
        if name is None:
            refuse({(self.key,): f"is required. {suggest('', entries)}"})
        if str(name) not in entries:
            refuse({(self.key,): f"'{name}' is not known. {suggest(str(name), entries)}"})
        for key in block.keys() - entries[name].model_fields.keys():
            if others := [other for other, entry in entries.items() if key in entry.model_fields]:
                refuse({(key,): f"unknown key for `{self.key}: {name}`. It belongs to {' and '.join(sorted(others))}."})
        if entries[name].__module__.startswith("workflow_lib."):
            if block.get("extra") and "extra" in entries[name].model_fields:
                refuse({("extra",): f"is for plugins, and `{self.key}: {name}` reads nothing in it. Remove it."})
        elif unknown := sorted(map(str, block.keys() - entries[name].model_fields.keys())):
            refuse(
                {(key,): f"unknown key for `{self.key}: {name}`. A plugin's own go under `extra`." for key in unknown}
            )
        return entries[name].model_validate({**block, self.key: name})
