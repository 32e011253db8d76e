"""What all jobs share."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from workflow_lib.core.digests import PACKAGE, canonical_json, digest_code
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import Frozen

JOBS: dict[str, type["Job"]] = {}


@dataclass(frozen=True)
class Context:
    """Where a job runs. It never changes what the job writes."""

    layout: Layout
    cpus: int = 1
    on_cluster: bool = False


def no_rerun() -> Any:
    """Marks a field that the stage reads, but whose change is no reason to run it again."""
    return Field(exclude=True)


class Job(Frozen):
    stage: ClassVar[str]
    module: ClassVar[str]
    """Of `workflow_lib.stages`: where the function named `stage` is."""
    modules: ClassVar[tuple[str, ...]] = ()
    """The code that decides the stage's bytes."""
    of: ClassVar[Callable[..., "Job"]]
    """Makes the job from the snapshot and the rule's wildcards."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "stage" in vars(cls):
            JOBS[cls.stage] = cls

    @property
    def is_pinned(self) -> bool:
        """Whether its output's path alone says what that holds."""
        return False

    def inputs(self, layout: Layout) -> list[Path]:
        return []

    def gates(self, layout: Layout) -> list[Path]:
        """Files that must exist first, but whose age says nothing."""
        return []

    def selected_code(self) -> list[Path]:
        """Of the format or task that the settings choose."""
        return []

    def code_digest(self) -> str:
        return digest_code([*(PACKAGE / module for module in self.modules), *self.selected_code()])

    def param(self) -> str:
        return canonical_json({"settings": self.model_dump(mode="json"), "code": self.code_digest()})

    def execute(self, context: Context) -> None:
        getattr(importlib.import_module(f"workflow_lib.stages.{self.module}"), self.stage)(self, context)
