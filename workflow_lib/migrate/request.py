"""Holds the command-line options of `shardline migrate`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from workflow_lib.config.yaml_documents import parse_yaml_value
from workflow_lib.core.errors import ShardlineError


@dataclass(frozen=True)
class MigrationRequest:
    """Names the file to migrate, and holds the user's options. Most fields are named after their option."""

    source: Path
    datasets: dict[str, str]
    """Maps a dataset's or split's name to the path from `--dataset NAME=PATH`. A bare PATH has the name ""."""
    overrides: dict[str, Any]
    """Maps a dotted key of the run to the value from `--set`."""
    model: str | None = None
    """The folder or hub name that replaces the source's model."""
    task: str | None = None
    """The `task.kind` that replaces the one that the source gives or suggests."""
    ranks: int | None = None
    """The number of GPUs that the source ran on. It wins over the source's own number."""
    run: str | None = None
    """The name of the run to export, if the source is a Shardline config. None means the config's only run."""
    to_mindspeed: bool = False
    """Whether to write MindSpeed-MM's YAML instead of Shardline's. The next four fields apply only then."""
    model_id: str | None = None
    """The name under which the user's MindSpeed-MM plugin registers the model. None keeps the source's, if any."""
    dataset_type: str | None = None
    """The name under which the user's MindSpeed-MM plugin registers the dataset. None keeps the source's, if any."""
    plugins: list[str] = field(default_factory=list)
    """The packages that MindSpeed-MM imports to register `model_id` and `dataset_type`. Empty keeps the source's."""
    collator: str | None = None
    """The name of MindSpeed-MM's collator. None keeps the source's, or else takes `model_id`."""
    without: list[str] = field(default_factory=list)
    """Names or glob patterns of the unsupported settings that the user accepts losing."""
    script_cwd: str = ""
    """The directory that a launch script changes to with `cd` before it trains. This is not an option."""

    @classmethod
    def from_cli(cls, source: Path, datasets: Sequence[str] = (), overrides: Sequence[str] = (), **others: Any) -> Self:
        """Builds a request from the raw `--dataset [NAME=]PATH` and `--set KEY=VALUE` strings, and other fields."""
        if malformed := [override for override in overrides if "=" not in override]:
            raise ShardlineError(f"--set {malformed[0]} has no value. Write KEY=VALUE, such as training.epochs=3.")
        pairs = (text.split("=", 1) if "=" in text and not os.path.exists(text) else ["", text] for text in datasets)
        if len(paths := dict(pairs)) < len(datasets):
            raise ShardlineError("--dataset is given twice for the same data. Write each as NAME=PATH.")
        values = {key: parse_yaml_value(value) for key, value in (text.split("=", 1) for text in overrides)}
        return cls(source, paths, values, **others)

    def resolve_path(self, path: str) -> str:
        """Returns the absolute location of a path that the source names, or `path` unchanged if nothing is there.

        A relative path is tried from the working directory, then from the source's folder and the three above it,
        each joined with `script_cwd`. A Megatron data prefix counts as found if its `.idx` file exists.
        """
        if not path or len(path) > 4000:
            return path
        for start in (Path.cwd(), *self.source.absolute().parents[:4]):
            candidate = start / self.script_cwd / Path(path).expanduser()
            if os.path.exists(candidate) or os.path.exists(f"{candidate}.idx"):
                return os.path.normpath(candidate)
        return path
