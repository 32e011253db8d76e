"""One name picks a settings class, and that class imports its heavy code late."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.settings import Settings, raise_validation_errors

SettingsT = TypeVar("SettingsT", bound=Settings)
SettingsClassT = TypeVar("SettingsClassT", bound=type[Settings])


class Registry(Generic[SettingsT]):
    """Built-in entries are the folders of `package`, so adding one touches no other file."""

    def __init__(self, package: str, key: str, default: str | None = None) -> None:
        self._package = package
        self.key = key
        self.default = default
        self._entries: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[SettingsClassT], SettingsClassT]:
        def add(entry: SettingsClassT) -> SettingsClassT:
            if self._entries.setdefault(name, entry) is not entry:
                raise ValueError(f"The {self.key} '{name}' is registered twice.")
            return entry

        return add

    def entries(self) -> dict[str, type[SettingsT]]:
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
            raise_validation_errors({(self.key,): f"is required. {did_you_mean('', entries)}"})
        if str(name) not in entries:
            raise_validation_errors({(self.key,): f"'{name}' is not known. {did_you_mean(str(name), entries)}"})
        for key in block.keys() - entries[name].model_fields.keys():
            if others := [other for other, entry in entries.items() if key in entry.model_fields]:
                raise_validation_errors(
                    {(key,): f"unknown key for `{self.key}: {name}`. It belongs to {' and '.join(sorted(others))}."}
                )
        if entries[name].__module__.startswith("workflow_lib."):
            if block.get("extra") and "extra" in entries[name].model_fields:
                raise_validation_errors(
                    {("extra",): f"is for plugins, and `{self.key}: {name}` reads nothing in it. Remove it."}
                )
        elif unknown := sorted(map(str, block.keys() - entries[name].model_fields.keys())):
            raise_validation_errors(
                {(key,): f"unknown key for `{self.key}: {name}`. A plugin's own go under `extra`." for key in unknown}
            )
        return entries[name].model_validate({**block, self.key: name})
