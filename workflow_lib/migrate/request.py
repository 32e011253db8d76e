"""What the user says beside the source."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from workflow_lib.config.documents import read_value
from workflow_lib.core.errors import ShardlineError


@dataclass(frozen=True)
class Request:
    source: Path
    model: str | None
    datasets: dict[str, str]
    """By the name of a dataset or split. The empty name is for the data as a whole."""
    task: str | None
    ranks: int | None
    changes: dict[str, Any]
    run: str | None
    to_mindspeed: bool
    model_id: str | None
    dataset_type: str | None
    plugins: list[str]
    collator: str | None
    entered: str = ""
    """Where a script's `cd` commands lead."""

    @classmethod
    def of(
        cls,
        source: Path,
        model: str | None,
        datasets: list[str],
        task: str | None,
        ranks: int | None,
        changes: list[str],
        *rest: Any,
    ) -> Self:
        if bad := [change for change in changes if "=" not in change]:
            raise ShardlineError(f"--set {bad[0]} has no value. Write it as training.epochs=3.")
        parted = (
            each.partition("=") if "=" in each and not os.path.exists(each) else ("", "", each) for each in datasets
        )
        if len(named := {name: path for name, _, path in parted}) < len(datasets):
            raise ShardlineError("--dataset is given twice for the same data. Write each as NAME=PATH.")
        values = {key: read_value(value) for key, _, value in (change.partition("=") for change in changes)}
        return cls(source, model, named, task, ranks, values, *rest)

    def locate(self, path: str) -> str:
        """A source's relative path may count from here, or from its own folder or one above."""
        if not path or len(path) > 4000:
            return path
        for folder in (start / self.entered for start in (Path.cwd(), *self.source.absolute().parents[:4])):
            if any(os.path.exists(f"{folder / Path(path).expanduser()}{suffix}") for suffix in ("", ".idx")):
                return os.path.normpath(folder / Path(path).expanduser())
        return path
