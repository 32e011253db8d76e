"""What all jobs share: the digest of their settings and code, and the stamps that they leave."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from workflow_lib.core.code_digests import digest_code, find_imported_files, find_plugin_root
from workflow_lib.core.digests import PACKAGE_DIR, canonical_json
from workflow_lib.core.files import make_private, private_umask
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import FrozenModel
from workflow_lib.stages.jobs.stamps import Stamp, digest_input_stamps, stamp_path
from workflow_lib.tasks.base import TaskSettings

JOB_CLASSES: dict[str, type["Job"]] = {}


@dataclass(frozen=True)
class JobContext:
    """Where a job runs. It never changes what the job writes."""

    layout: ResultsLayout
    num_cpus: int = 1
    on_cluster: bool = False


def no_rerun_field() -> Any:
    """Marks a field that the stage reads, but whose change is no reason to run it again."""
    return Field(exclude=True)


class Job(FrozenModel):
    stage: ClassVar[str]
    module: ClassVar[str]
    """Of `workflow_lib.stages`: where the function named `stage` is."""
    is_content_addressed: ClassVar[bool] = False
    """Whether its output's path alone says what that holds, so that an existing one is never made again."""
    from_snapshot: ClassVar[Callable[..., "Job"]]
    """Makes the job from the snapshot and the rule's wildcards."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "stage" in vars(cls):
            JOB_CLASSES[cls.stage] = cls

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return []

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Files that must exist first, but whose content does not change what the job writes."""
        return []

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """The outputs of its rule."""
        raise NotImplementedError

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Lists what else the job has written, once it has run. If one of those goes missing, it runs again."""
        return ()

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """The files and folders in which it handles sensitive text. Only their owner may read them."""
        return []

    def code_files(self) -> list[Path]:
        return find_stage_code_files(self.module, frozenset(_iter_settings_classes(self)))

    def code_digest(self) -> str:
        return compute_stage_code_digest(self.module, frozenset(_iter_settings_classes(self)))

    def snakemake_param(self) -> str:
        return canonical_json({"settings": self.model_dump(mode="json"), "code": self.code_digest()})

    def execute(self, context: JobContext) -> None:
        with self.stamp_on_success(context.layout):
            getattr(importlib.import_module(f"workflow_lib.stages.{self.module}"), self.stage)(self, context)

    @contextmanager
    def stamp_on_success(self, layout: ResultsLayout) -> Iterator[None]:
        """Removes the job's stamps, and writes new ones only if the block succeeds."""
        outputs, private = self.outputs(layout), self.private_paths(layout)
        param, upstream = self.snakemake_param(), digest_input_stamps(map(Stamp.read_for_output, self.inputs(layout)))
        for output in outputs:
            stamp_path(output).unlink(missing_ok=True)
        for path in private:
            make_private(path)
        with private_umask(any(output.is_relative_to(path) for output in outputs for path in private)):
            yield
            stamp = Stamp.from_files(param, upstream, [*outputs, *self.undeclared_outputs(layout)], layout)
            for output in outputs:
                stamp.write(stamp_path(output))


def find_stage_code_files(stage_module: str, classes: frozenset[type]) -> list[Path]:
    """Lists the code that a stage can run: its module, the classes of its settings, and all that those import.

    A task imports its encoder, model and scorer inside methods, which count only for the stages that call them.
    The `config` package only produces settings, and a job's param holds their values.
    """
    roots = {PACKAGE_DIR / "stages" / f"{stage_module}.py"}
    for each in {base for own in classes for base in own.__mro__ if issubclass(base, FrozenModel)}:
        file = Path(inspect.getfile(each))
        roots.add(file if file.is_relative_to(PACKAGE_DIR) else find_plugin_root(file))
    return find_imported_files(roots, lazy_methods=vars(TaskSettings).keys(), skip=[PACKAGE_DIR / "config"])


@cache
def compute_stage_code_digest(stage_module: str, classes: frozenset[type]) -> str:
    return digest_code(find_stage_code_files(stage_module, classes))


def _iter_settings_classes(value: Any) -> Iterator[type]:
    """Yields the classes of the settings in a job, such as its format or task, but for those marked `no_rerun`."""
    if isinstance(value, BaseModel):
        yield type(value)
        value = [getattr(value, name) for name, field in type(value).model_fields.items() if not field.exclude]
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_settings_classes(item)
