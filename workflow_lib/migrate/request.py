"""What the user says beside the source."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from workflow_lib.config.yaml_documents import parse_yaml_value
from workflow_lib.core.errors import ShardlineError


@dataclass(frozen=True)
class MigrationRequest:
    source: Path
    datasets: dict[str, str]
    """By the name of a dataset or split. The empty name is for the data as a whole."""
    overrides: dict[str, Any]
    model: str | None = None
    task: str | None = None
    ranks: int | None = None
    run: str | None = None
    to_mindspeed: bool = False
    model_id: str | None = None
    dataset_type: str | None = None
    plugins: list[str] = field(default_factory=list)
    collator: str | None = None
    without: list[str] = field(default_factory=list)
    """Names or patterns of unsupported settings that the user accepts to lose."""
    script_cwd: str = ""
    """Where a script's `cd` commands lead."""

    @classmethod
    def from_cli(cls, source: Path, datasets: Sequence[str] = (), overrides: Sequence[str] = (), **others: Any) -> Self:
        if bad := [change for change in overrides if "=" not in change]:
            raise ShardlineError(f"--set {bad[0]} has no value. Write it as training.epochs=3.")
        parted = (
            each.partition("=") if "=" in each and not os.path.exists(each) else ("", "", each) for each in datasets
        )
        if len(named := {name: path for name, _, path in parted}) < len(datasets):
            raise ShardlineError("--dataset is given twice for the same data. Write each as NAME=PATH.")
        values = {key: parse_yaml_value(value) for key, _, value in (change.partition("=") for change in overrides)}
        return cls(source, named, values, **others)

    def resolve_path(self, path: str) -> str:
        """A source's relative path may count from here, or from its own folder or one above."""
        if not path or len(path) > 4000:
            return path
        for folder in (start / self.script_cwd for start in (Path.cwd(), *self.source.absolute().parents[:4])):
            if any(os.path.exists(f"{folder / Path(path).expanduser()}{suffix}") for suffix in ("", ".idx")):
                return os.path.normpath(folder / Path(path).expanduser())
        return path
