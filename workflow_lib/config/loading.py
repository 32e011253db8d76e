"""From YAML files to a checked `Config`, with every problem reported at its line."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from workflow_lib.config.documents import Document, Keys, read_document
from workflow_lib.config.schema import Config
from workflow_lib.config.sweeps import SweepSettings, expand_sweep
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import Layout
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


class Outline(NamedTuple):
    layout: Layout
    plugins: list[str]
    sensitive: set[str]


def read_outline(files: Sequence[Path] = ()) -> Outline:
    """For looking at what was made. The rest of the config may have moved on, or be absent."""
    document = Document()
    for path in files or filter(Path.is_file, [DEFAULT_CONFIG]):
        document.merge(read_document(path))
    results, store, datasets = map(document.content.get, ("results", "store", "datasets"))
    blocks = datasets.items() if isinstance(datasets, dict) else ()
    return Outline(
        Layout.of(str(results or "results"), str(store) if store else None),
        _plugins(document),
        {name for name, block in blocks if isinstance(block, dict) and block.get("sensitive")},
    )


def _plugins(document: Document) -> list[str]:
    plugins = document.content.get("plugins") or []
    return list(map(str, plugins if isinstance(plugins, list) else [plugins]))


def parse_config(document: Document) -> Config:
    import_plugins(_plugins(document))
    if "sweeps" in document.content:
        raise ShardlineError(f"{document.place(('sweeps',))}: sweeps: unknown key. Give a run a `sweep` block.")
    runs, sweeps = document.content.get("runs"), {}
    for name, run in runs.items() if isinstance(runs, dict) else ():
        if isinstance(run, dict) and run.get("sweep") is not None:
            with _explained(document, ("runs", name, "sweep")):
                sweeps[name] = expand_sweep(document, name, SweepSettings.model_validate(run["sweep"]))
    with _explained(document):
        return Config.model_validate(document.content | {"sweeps": sweeps})


@contextmanager
def _explained(document: Document, block: Keys = ()) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        lines: dict[object, str] = {}
        for problem in error.errors():
            keys = (*block, *(str(key) for key in problem["loc"] if key != "[key]"))
            place, why = document.place(keys) or "config", _why(problem)
            # The cells of a sweep share their lines, and so their mistakes.
            same = (place, keys[2:] if keys[:1] == ("runs",) else keys, why)
            lines.setdefault(same, f"{place}: {'.'.join(keys)}: {why}")
        raise ShardlineError("\n".join(lines.values())) from None


def _why(problem: ErrorDetails) -> str:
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
    return why
