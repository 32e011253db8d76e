"""Loads YAML files into a validated `Config`, and reports every problem at its line."""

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
"""The config that is read when no file is named, relative to the working directory. Named files replace it."""
CLUSTER_CONFIG = Path("slurm/cluster.yaml")
"""The site's SLURM settings. If this file exists, it gives the defaults of the config's `cluster` block."""


def load_config(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads, merges and validates the config files. Raises a `ConfigError` that lists all problems."""
    return parse_config(load_document(files, overrides))


def load_document(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> ConfigDocument:
    """Merges `slurm/cluster.yaml`, the files and the `--config` overrides in that order, without validating them.

    With no files, `config/config.yaml` is read.
    """
    document = _load_cluster_document()
    for path in files or [DEFAULT_CONFIG]:
        if not path.is_file():
            raise ShardlineError(f"There is no {path}. Name a config with --configfile, or run `shardline init .`.")
        document.merge(read_document(path))
    if overrides:
        document.merge(ConfigDocument(dict(overrides), {(key,): "--config" for key in overrides}))
    return document


def make_config_name(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> str:
    """Returns a name for a config, from its file names and the keys that `--config` sets.

    The values of those keys may be secret, so the name has only their digest.
    """
    names = [os.path.relpath(file) for file in files or [DEFAULT_CONFIG]]
    if overrides:
        names += ["--config", *overrides, f"({digest_value(str(overrides))[:8]})"]
    return " ".join(names)


def document_from_dict(content: Mapping[str, Any], location: str) -> ConfigDocument:
    """Returns the document for a config that comes from no file. Its problems are reported at `location`."""
    document = _load_cluster_document()
    document.merge(ConfigDocument(dict(content), {(): location}))
    return document


def _load_cluster_document() -> ConfigDocument:
    return read_document(CLUSTER_CONFIG).nest_under("cluster") if CLUSTER_CONFIG.is_file() else ConfigDocument()


def parse_config(document: ConfigDocument) -> Config:
    """Validates a document and returns its `Config`. Raises a `ConfigError` that lists all problems.

    This imports the document's plugins, and expands its sweeps in place.
    """
    config, problems, _ = validate_document(document)
    if problems or not config:
        raise ConfigError(problems)
    return config


class PartialConfig(NamedTuple):
    """Holds the few settings that are needed to look at existing results."""

    layout: ResultsLayout
    """The paths under `results` and in `store`, the folder of the trainings' checkpoints."""
    plugins: list[str]
    """The names of the plugins, which have not been imported."""


def load_partial_config(files: Sequence[Path] = ()) -> PartialConfig:
    """Reads only `results`, `store` and `plugins`. Other keys may be invalid, and the default file may be absent."""
    document = ConfigDocument()
    for path in files or filter(Path.is_file, [DEFAULT_CONFIG]):
        document.merge(read_document(path))
    results, store = map(document.content.get, ("results", "store"))
    layout = ResultsLayout.from_settings(str(results or "results"), str(store) if store else None)
    return PartialConfig(layout, get_plugin_names(document))
