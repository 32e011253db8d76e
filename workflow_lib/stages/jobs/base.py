"""The base class of all jobs, which digests a job's settings and code, runs its stage and stamps its outputs.

A stage is the function that does a rule's work. A stamp is a hidden file beside an output, which records what the
output was built from. The config snapshot is the resolved config, with the digests of its raw files.
"""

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
"""Maps each stage's name to its job class. A subclass of `Job` that sets `stage` adds itself."""


@dataclass(frozen=True)
class JobContext:
    """Says where a job runs and with how many CPUs. None of this changes what the job writes."""

    layout: ResultsLayout
    num_cpus: int = 1
    """The number of CPUs that `train` and `predict` use outside SLURM. On a cluster, they use their allocation."""
    on_cluster: bool = False
    """Whether the workflow submits its jobs to SLURM."""


def no_rerun_field() -> Any:
    """Declares a job's field that the stage reads, but whose change does not rerun the stage."""
    return Field(exclude=True)


class Job(FrozenModel):
    """Describes one execution of a Snakemake rule: the settings that it may read, and the files that it uses."""

    stage: ClassVar[str]
    """The name of the rule, and of the function that does the work."""
    module: ClassVar[str]
    """The module of `workflow_lib.stages` that defines that function."""
    is_content_addressed: ClassVar[bool] = False
    """Whether the output's path determines its content, so that an existing output is never rebuilt."""
    from_snapshot: ClassVar[Callable[..., "Job"]]
    """Builds the job from the config snapshot, and the rule's wildcards as keywords. Each subclass defines it."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "stage" in vars(cls):
            JOB_CLASSES[cls.stage] = cls

    @property
    def wildcards(self) -> dict[str, str]:
        """Those of `run`, `dataset`, `split` and `part` that the job's rule has as wildcards."""
        fields = vars(self) | (
            {"dataset": split.dataset, "split": split.name} if (split := vars(self).get("split")) else {}
        )
        return {name: str(fields[name]) for name in ("run", "dataset", "split", "part") if name in fields}

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the outputs of other jobs that this job reads. A change to one of them reruns this job."""
        return []

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the files that must exist first, but whose content does not change what the job writes."""
        return []

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the outputs that the job's rule declares to Snakemake."""
        raise NotImplementedError

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the other files that the finished job has written. The job reruns if one goes missing."""
        return ()

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """Returns the files and folders that hold sensitive text, and that only their owner may read."""
        return []

    def code_files(self) -> list[Path]:
        """Returns the source files that the job can run."""
        return _find_code_files(self.module, frozenset(_iter_settings_classes(self)))

    def code_digest(self) -> str:
        """Returns the digest of the code whose change reruns the job."""
        return _digest_code_files(self.module, frozenset(_iter_settings_classes(self)))

    def snakemake_param(self) -> str:
        """Returns the job's settings and code digest as JSON, which Snakemake compares between invocations."""
        return canonical_json({"settings": self.model_dump(mode="json"), "code": self.code_digest()})

    def execute(self, context: JobContext) -> None:
        """Imports and calls the stage's function, and stamps the outputs if it succeeds."""
        with self.stamp_on_success(context.layout):
            getattr(importlib.import_module(f"workflow_lib.stages.{self.module}"), self.stage)(self, context)

    @contextmanager
    def stamp_on_success(self, layout: ResultsLayout) -> Iterator[None]:
        """Removes the job's stamps and protects its private paths, then writes new stamps if the block succeeds."""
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


def _find_code_files(stage_module: str, classes: frozenset[type]) -> list[Path]:
    """Lists the code that a stage can run: its module, the classes of its settings, and all their imports.

    A task imports its encoder, model and scorer inside methods, which count only for the stages that call them.
    The `config` package is skipped, since it only produces settings, and a job's param holds their values.
    """
    roots = {PACKAGE_DIR / "stages" / f"{stage_module}.py"}
    for model_class in {base for cls in classes for base in cls.__mro__ if issubclass(base, FrozenModel)}:
        file = Path(inspect.getfile(model_class))
        roots.add(file if file.is_relative_to(PACKAGE_DIR) else find_plugin_root(file))
    return find_imported_files(roots, lazy_methods=vars(TaskSettings).keys(), skip=[PACKAGE_DIR / "config"])


@cache
def _digest_code_files(stage_module: str, classes: frozenset[type]) -> str:
    return digest_code(_find_code_files(stage_module, classes))


def _iter_settings_classes(value: Any) -> Iterator[type]:
    """Yields the classes of the settings in a job, such as its format or task, except in a `no_rerun_field`."""
    if isinstance(value, BaseModel):
        yield type(value)
        value = [getattr(value, name) for name, field in type(value).model_fields.items() if not field.exclude]
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_settings_classes(item)
