"""Imports the modules that the config's `plugins` names, and those that installed packages offer."""

import importlib
import os
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata

from workflow_lib.core.errors import ShardlineError

ENTRY_POINT_GROUP = "shardline.plugins"
"""The entry-point group in which an installed package declares a plugin, so that no config has to list it."""


def import_plugins(names: Iterable[str]) -> None:
    """Imports all installed plugins, and then each of `names`, which is a module or an entry point.

    A module may also lie in the working directory, which is added to `sys.path`. Raises `ShardlineError` if an import
    fails.
    """
    installed = installed_plugins()
    for name, module in installed.items():
        _import_plugin(name, module, "Fix the plugin's package, or uninstall it.")
    for name in names:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        _import_plugin(name, installed.get(name, name), "Install the plugin, or put it in the working directory.")


@cache
def installed_plugins() -> dict[str, str]:
    """Returns the module of each installed `shardline.plugins` entry point, by the entry point's name."""
    return {point.name: point.module for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _import_plugin(name: str, module: str, fix: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a plugin can raise anything
        problem = f"plugins: '{name}' cannot be imported ({type(error).__name__}: {error})."
        raise ShardlineError(f"{problem} {fix if isinstance(error, ImportError) else 'Fix the plugin.'}") from error
