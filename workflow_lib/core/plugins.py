"""Imports the modules that the config's `plugins` names."""

import importlib
import os
import sys
from collections.abc import Iterable

from workflow_lib.core.errors import ShardlineError


def import_plugins(modules: Iterable[str]) -> None:
    for module in modules:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            importlib.import_module(module)
        except Exception as error:  # a plugin can raise anything
            raise ShardlineError(
                f"plugins: '{module}' cannot be imported ({type(error).__name__}: {error}). "
                "Install it, or put it in the working directory."
            ) from error
