"""Maps a name in the config, such as `format: conll`, to its settings class.

A settings class imports heavy code only when it is used, so loading all entries is cheap.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.settings import Settings, raise_validation_errors

SettingsT = TypeVar("SettingsT", bound=Settings)
SettingsClassT = TypeVar("SettingsClassT", bound=type[Settings])


class Registry(Generic[SettingsT]):
    """Holds the settings classes of one kind, such as formats or tasks, by name.

    Every subpackage of `package` is imported for the built-in entries, so adding one touches no other file. `key` is
    the setting that names the entry, and `default` is the entry for a block without that setting.
    """

    def __init__(self, package: str, key: str, default: str | None = None) -> None:
        self._package = package
        self.key = key
        self.default = default
        self._entries: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[SettingsClassT], SettingsClassT]:
        """Returns a class decorator that registers a settings class under `name`."""

        def add(entry: SettingsClassT) -> SettingsClassT:
            if self._entries.setdefault(name, entry) is not entry:
                raise ValueError(f"The {self.key} '{name}' is registered twice.")
            return entry

        return add

    def entries(self) -> dict[str, type[SettingsT]]:
        """Returns all registered classes by name, after importing the built-in ones."""
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            if module.ispkg:
                importlib.import_module(f"{self._package}.{module.name}")
        return self._entries

    def parse(self, block: Any) -> Any:
        """Validates a config block as the settings class that the block names. Serves as a pydantic validator.

        Returns an instance of that class. A value that is no dict is returned unchanged, for pydantic to judge.
        """
        block = {} if block is None else block
        if not isinstance(block, dict):
            return block
        entries = self.entries()
        name = block.get(self.key, self.default)
        if name is None:
            raise_validation_errors({(self.key,): f"is required. {did_you_mean('', entries)}"})
        if str(name) not in entries:
            raise_validation_errors({(self.key,): f"'{name}' is not known. {did_you_mean(str(name), entries)}"})
        choice, fields = f"`{self.key}: {name}`", entries[name].model_fields
        for key in block.keys() - fields.keys():
            if owners := " and ".join(sorted(other for other in entries if key in entries[other].model_fields)):
                raise_validation_errors({(key,): f"unknown key for {choice}. It belongs to {owners}."})
        if entries[name].__module__.startswith("workflow_lib."):
            if block.get("extra") and "extra" in fields:
                raise_validation_errors({("extra",): f"is for plugins, and {choice} reads nothing in it. Remove it."})
        elif unknown := sorted(map(str, block.keys() - fields.keys())):
            message = f"unknown key for {choice}. A plugin's own go under `extra`."
            raise_validation_errors({(key,): message for key in unknown})
        return entries[name].model_validate({**block, self.key: name})
