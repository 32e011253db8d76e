"""From YAML files to a checked `Config`, with every problem reported at its line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workflow_lib.config.documents import Document, read_document
from workflow_lib.config.examining import examine, plugins_of
from workflow_lib.config.problems import ConfigError
from workflow_lib.config.schema import Config
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import Layout

DEFAULT_CONFIG = Path("config/config.yaml")
SITE_FILE = Path("slurm/cluster.yaml")


def load_config(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> Config:
    return parse_config(load_document(files, overrides))


def load_document(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> Document:
    """The given files, merged in order, replace the default one."""
    document = _site_document()
    for path in files or [DEFAULT_CONFIG]:
        if not path.is_file():
            raise ShardlineError(f"There is no {path}. Name a config with --configfile, or run `shardline init .`.")
        document.merge(read_document(path))
    if overrides:
        document.merge(Document(dict(overrides), {(key,): "--config" for key in overrides}))
    return document


def config_name(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> str:
    """Names a config by its files, and by the keys that `--config` sets. Their values may be secret."""
    names = [os.path.relpath(file) for file in files or [DEFAULT_CONFIG]]
    if overrides:
        names += ["--config", *overrides, f"({digest_value(str(overrides))[:8]})"]
    return " ".join(names)


def given_document(content: Mapping[str, Any], place: str) -> Document:
    """For a config that comes from no file."""
    (document := _site_document()).merge(Document(dict(content), {(): place}))
    return document


def _site_document() -> Document:
    return read_document(SITE_FILE).under("cluster") if SITE_FILE.is_file() else Document()


def parse_config(document: Document) -> Config:
    config, problems, _ = examine(document)
    if problems or not config:
        raise ConfigError(problems)
    return config


class Outline(NamedTuple):
    layout: Layout
    plugins: list[str]


def read_outline(files: Sequence[Path] = ()) -> Outline:
    """For looking at what was made. The rest of the config may have moved on, or be absent."""
    document = Document()
    for path in files or filter(Path.is_file, [DEFAULT_CONFIG]):
        document.merge(read_document(path))
    results, store = map(document.content.get, ("results", "store"))
    return Outline(Layout.of(str(results or "results"), str(store) if store else None), plugins_of(document))
