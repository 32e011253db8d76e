"""Kinds of model that transformers lacks, by the `model_type` in their config.json."""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path

from workflow_lib.core.code_digests import PluginDigests

Installer = Callable[[], None]


class ModelRegistry:
    def __init__(self) -> None:
        self._installers: dict[str, Installer] = {}

    def register(self, model_type: str) -> Callable[[Installer], Installer]:
        """For a function that tells transformers' Auto classes of the model. It is called only where one is built."""

        def add(installer: Installer) -> Installer:
            if model_type in self._installers:
                raise ValueError(f"The model type '{model_type}' is registered twice.")
            self._installers[model_type] = cache(installer)
            return installer

        return add

    def install(self) -> None:
        for installer in self._installers.values():
            installer()

    def plugin_digests(self) -> dict[str, PluginDigests]:
        """Returns the digests of each model type's plugin."""
        files = {name: Path(inspect.getfile(inspect.unwrap(each))) for name, each in self._installers.items()}
        return {name: PluginDigests.from_file(file) for name, file in files.items()}


MODELS = ModelRegistry()
