"""From YAML files to a checked `Config`, with every problem reported at its line."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from workflow_lib.config.documents import Document, read_document
from workflow_lib.config.schema import Config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins

DEFAULT_CONFIG = Path("config/config.yaml")
SITE_FILE = Path("slurm/cluster.yaml")


def load_config(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> Config:
    """The given files, merged in order, replace the default one."""
    document = read_document(SITE_FILE).under("cluster") if SITE_FILE.is_file() else Document()
    for path in files or [DEFAULT_CONFIG]:
        if not path.is_file():
            raise ShardlineError(f"There is no {path}. Name a config with --configfile, or run `shardline init .`.")
        document.merge(read_document(path))
    if overrides:
        document.merge(Document(dict(overrides), {(key,): "--config" for key in overrides}))
    return parse_config(document)


def parse_config(document: Document) -> Config:
    plugins = document.content.get("plugins") or []
    import_plugins(map(str, plugins if isinstance(plugins, list) else [plugins]))
    try:
        return Config.model_validate(document.content)
    except ValidationError as error:
        raise ShardlineError("\n".join(_explain(problem, document) for problem in error.errors())) from None


def _explain(problem: ErrorDetails, document: Document) -> str:
    keys = tuple(str(key) for key in problem["loc"] if key != "[key]")
    given = "nothing" if problem["input"] is None else repr(problem["input"])[:60]
    match problem["type"]:
        case "refused":
            why = problem["msg"]
        case "missing":
            why = "is required. Add it."
        case "value_error":
            why = f"{problem['msg'].removeprefix('Value error, ')}."
        case "string_pattern_mismatch" if problem["loc"][-1] == "[key]":
            why = "is not a usable name. Use letters, digits, `_` and `-`, and start with a letter or digit."
        case "model_type" | "dict_type" | "model_attributes_type":
            why = f"should be a block of `key: value` lines, but is {given}."
        case _:
            why = f"{problem['msg'].removeprefix('Input ')}, but is {given}."
    return f"{document.place(keys) or 'config'}: {'.'.join(keys)}: {why}"
