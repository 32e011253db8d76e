"""Imports the modules that the config's `plugins` names, and those that installed packages offer."""

import importlib
import os
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata

from workflow_lib.core.errors import ShardlineError

ENTRY_POINT_GROUP = "shardline.plugins"


def import_plugins(names: Iterable[str]) -> None:
    """A name is a module's, or an entry point's."""
    installed = installed_plugins()
    for name, module in installed.items():
        _import_plugin(name, module, "Mend its package, or uninstall it.")
    for name in names:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        _import_plugin(name, installed.get(name, name), "Install it, or put it in the working directory.")


@cache
def installed_plugins() -> dict[str, str]:
    return {point.name: point.module for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def _import_plugin(name: str, module: str, fix: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a plugin can raise anything
        fix = fix if isinstance(error, ImportError) else "Mend it."
        raise ShardlineError(
            f"plugins: '{name}' cannot be imported ({type(error).__name__}: {error}). {fix}"
        ) from error
