"""Lets plugins add kinds of model that transformers lacks, by the `model_type` in their config.json."""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path

from workflow_lib.core.code_digests import PluginDigests

Installer = Callable[[], None]
"""A plugin's function that registers its model with transformers' Auto classes."""


class ModelRegistry:
    """Holds the plugins' installers, which run only in processes that load a model, so others import no torch."""

    def __init__(self) -> None:
        self._installers: dict[str, Installer] = {}

    def register(self, model_type: str) -> Callable[[Installer], Installer]:
        """Returns a decorator that records a function as the installer of `model_type`."""

        def add(installer: Installer) -> Installer:
            if model_type in self._installers:
                raise ValueError(f"The model type '{model_type}' is registered twice.")
            self._installers[model_type] = cache(installer)
            return installer

        return add

    def install(self) -> None:
        """Calls every installer that has not run yet."""
        for installer in self._installers.values():
            installer()

    def plugin_digests(self) -> dict[str, PluginDigests]:
        """Returns the digests of the code of each model type's plugin, with which an edit to that code is noticed."""
        files = {name: Path(inspect.getfile(inspect.unwrap(func))) for name, func in self._installers.items()}
        return {name: PluginDigests.from_file(file) for name, file in files.items()}


MODELS = ModelRegistry()
"""The registry that plugins add their models to."""
