"""From YAML files to a checked `Config`, with every problem reported at its line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workflow_lib.config.problems import ConfigError
from workflow_lib.config.schema import Config
from workflow_lib.config.validation import get_plugin_names, validate_document
from workflow_lib.config.yaml_documents import ConfigDocument, read_document
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import ResultsLayout

DEFAULT_CONFIG = Path("config/config.yaml")
CLUSTER_CONFIG = Path("slurm/cluster.yaml")


def load_config(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> Config:
    return parse_config(load_document(files, overrides))


def load_document(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> ConfigDocument:
    """The given files, merged in order, replace the default one."""
    document = _load_cluster_document()
    for path in files or [DEFAULT_CONFIG]:
        if not path.is_file():
            raise ShardlineError(f"There is no {path}. Name a config with --configfile, or run `shardline init .`.")
        document.merge(read_document(path))
    if overrides:
        document.merge(ConfigDocument(dict(overrides), {(key,): "--config" for key in overrides}))
    return document


def make_config_name(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> str:
    """Names a config by its files, and by the keys that `--config` sets. Their values may be secret."""
    names = [os.path.relpath(file) for file in files or [DEFAULT_CONFIG]]
    if overrides:
        names += ["--config", *overrides, f"({digest_value(str(overrides))[:8]})"]
    return " ".join(names)


def document_from_dict(content: Mapping[str, Any], location: str) -> ConfigDocument:
    """For a config that comes from no file."""
    (document := _load_cluster_document()).merge(ConfigDocument(dict(content), {(): location}))
    return document


def _load_cluster_document() -> ConfigDocument:
    return read_document(CLUSTER_CONFIG).nest_under("cluster") if CLUSTER_CONFIG.is_file() else ConfigDocument()


def parse_config(document: ConfigDocument) -> Config:
    config, problems, _ = validate_document(document)
    if problems or not config:
        raise ConfigError(problems)
    return config


class PartialConfig(NamedTuple):
    layout: ResultsLayout
    plugins: list[str]


def load_partial_config(files: Sequence[Path] = ()) -> PartialConfig:
    """For looking at what was made. The rest of the config may have moved on, or be absent."""
    document = ConfigDocument()
    for path in files or filter(Path.is_file, [DEFAULT_CONFIG]):
        document.merge(read_document(path))
    results, store = map(document.content.get, ("results", "store"))
    return PartialConfig(
        ResultsLayout.from_settings(str(results or "results"), str(store) if store else None),
        get_plugin_names(document),
    )
