"""The one object that the Snakefile and the rules talk to."""

import shlex
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from snakemake.io import ancient
from snakemake.settings.types import DeploymentMethod

from workflow_lib.config.documents import Document
from workflow_lib.config.loading import given_document, load_document, parse_config
from workflow_lib.config.problems import ConfigError
from workflow_lib.config.snapshot import STATE, DigestCache, Snapshot
from workflow_lib.controller import recovery, resources, summary
from workflow_lib.controller.job_command import quote_job_commands
from workflow_lib.controller.resubmission import Resubmission, decide_retries
from workflow_lib.controller.shard_watch import check_shards, forget_purged
from workflow_lib.core import slurm
from workflow_lib.core.console import console
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError, describe
from workflow_lib.core.files import write_text
from workflow_lib.core.layout import Layout
from workflow_lib.models.settings import WeightsReceipt
from workflow_lib.stages.jobs import JOBS, Job


class Pipeline:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        """`config` counts only for a Snakemake `module`. Otherwise the files are read anew, for their line numbers."""
        self._workflow = workflow
        self._module_config = None if workflow.modifier.is_main_snakefile() else config
        self._train_rule = workflow.modifier.modify_rulename("train")
        self._slurm_job = slurm.current_job()  # the executor will clear SLURM's variables
        try:
            self._snapshot, self._frozen = self._freeze() if workflow.is_main_process else self._thaw()
        except (ShardlineError, OSError) as error:
            console.print(f"Error: {describe(error)}", style="bold red")
            sys.exit(1)
        self.layout = self._snapshot.layout
        self._job = cache(self._make_job)
        self._records_began = begin_records(self.layout)
        quote_job_commands()  # in a job too, which starts one more Snakemake under srun

    def inputs(self, stage: str) -> Callable[[Any], list[Any]]:
        def files(wildcards: Any) -> list[Any]:
            job = self._job(stage, **dict(wildcards.items()))
            inputs = [*job.inputs(self.layout), *([] if job.is_pinned else [self._records_began])]
            return [*map(str, inputs), *(ancient(str(path)) for path in job.gates(self.layout))]

        return files

    def param(self, stage: str) -> Callable[[Any], str]:
        return lambda wildcards: self._job(stage, **dict(wildcards.items())).param()

    def resources(self, stage: str = "cpu") -> dict[str, Callable[[Any], Any]]:
        return resources.for_rule(self._snapshot, stage)

    def all_cores(self, wildcards: Any) -> int:
        """On a cluster the allocation decides instead."""
        return int(self._workflow.cores) if self._workflow.local_exec and self._workflow.is_main_process else 1

    def shell_prefix(self) -> str:
        """Snakemake's own, and the two commands of our shell lines. A launch stays outside the container, with srun."""
        stage, launch = self._command(in_container=True), self._command(in_container=False)
        prefix = f'set -euo pipefail; shardline_stage() {{ {stage} "$@"; }}; shardline_launch() {{ {launch} "$@"; }}; '
        return prefix.replace("{", "{{").replace("}", "}}")

    def conda_environment(self, wildcards: Any) -> str | None:
        """Every rule runs where Shardline is installed. With `--use-conda`, that environment is activated too.

        Otherwise it is not named, since Snakemake would call `conda` on it, which micromamba's users lack.
        """
        is_wanted = DeploymentMethod.CONDA in self._workflow.deployment_settings.deployment_method
        return sys.prefix if is_wanted and Path(sys.prefix, "conda-meta").is_dir() else None

    def prepared(self) -> list[str]:
        layout, config = self.layout, self._snapshot.config
        manifests = [layout.manifest(name, split) for name, data in config.datasets.items() for split in data.sources]
        # A run that starts from another cannot be planned until that one is trained.
        plannable = [layout.run(name) for name in config.runs if not config.base_run(name)]
        runs = [path for run in plannable for path in (run.staging, run.model_check)]
        runs += [layout.run(name).lengths for name in config.runs]
        return [str(path) for path in (*manifests, *map(layout.validation_stamp, config.datasets), *runs)]

    def finished(self) -> list[str]:
        """Every promised file, so that Snakemake makes a deleted one again."""
        config, paths = self._snapshot.config, list[Path]()
        for name in config.runs:
            run = self.layout.run(name)
            predictions = [run.predictions(*split) for split in config.held_out(name)]
            paths += [run.plan, run.staging, run.model, run.steps, *predictions, run.metrics, run.report]
        paths += [self.layout.report, *map(self.layout.table, ("csv", "tex"))] if config.runs else []
        return [*self.prepared(), *map(str, paths)]

    def on_start(self) -> None:
        recovery.register(self._slurm_job, self._workflow.non_local_exec, self._frozen)
        if self._workflow.non_local_exec:
            decide_retries(self._train_rule, Resubmission(self.layout).allows)

    def on_success(self) -> None:
        summary.print_results(self._snapshot)

    def on_error(self) -> None:
        summary.print_failures([Path(log) for job in self._workflow.scheduler.failed for log in job.log])

    def _command(self, in_container: bool) -> str:
        python = shlex.join([sys.executable, "-m", "workflow_lib.stages", str(self._frozen)])
        if not self._workflow.remote_exec:
            return f"exec {python}"
        cluster = self._snapshot.config.cluster
        # Without `set -u`, since `module` and conda's scripts read unset variables.
        setup = f"set +u; source {shlex.quote(str(Path(cluster.setup).absolute()))}; " if cluster.setup else ""
        return f"{setup}exec {(in_container and cluster.container) or ''} {python} --on-cluster"

    def _document(self) -> Document:
        if self._module_config is None:
            settings = self._workflow.config_settings
            return load_document([_as_typed(Path(file)) for file in settings.configfiles], settings.config)
        if self._workflow.modifier.modify_path("results", "output") != "results":
            raise ShardlineError("Shardline's module takes no `prefix`. Set `results` in its config instead.")
        return given_document(self._module_config, "the module's config") if self._module_config else load_document()

    def _make_job(self, stage: str, **wildcards: str) -> Job:
        return JOBS[stage].of(self._snapshot, **wildcards)

    def _freeze(self) -> tuple[Snapshot, Path]:
        settings, digests = self._workflow.config_settings, DigestCache()
        if "--nolock" not in sys.argv:  # `shardline status` only looks
            recovery.recover()
        document = self._document()
        try:
            snapshot = Snapshot.take(parse_config(document), digests)
        except ConfigError as error:
            raise ConfigError(problem.at(document.place(problem.keys)) for problem in error.problems) from None
        forget_purged(snapshot)
        check_shards(snapshot, digests)
        digests.save()
        _check_placements(snapshot)
        frozen = snapshot.freeze()
        # Snakemake hands its config files on to the jobs. They get an empty one that lies beside the frozen config,
        # in place of the live ones. Those of a workflow that we are a module of are not ours to take away.
        if not (pointer := frozen.with_suffix(".yaml")).exists():
            write_text(pointer, "{}")
        settings.configfiles = [*(() if self._module_config is None else settings.configfiles), pointer.absolute()]
        return snapshot, frozen

    def _thaw(self) -> tuple[Snapshot, Path]:
        frozen = Path(self._workflow.config_settings.configfiles[-1]).with_suffix(".json")
        return Snapshot.thaw(frozen), frozen


def begin_records(layout: Layout) -> Path:
    """A file as old as Snakemake's records of jobs. Where it has no record, it takes a job's params as unchanged.

    Every job depends on this file, and so reruns if `.snakemake` was lost or the results moved.
    """
    if not (marker := STATE / f"records-{digest_value(str(layout.root))[:8]}").exists():
        write_text(marker, "")
    return marker


def _check_placements(snapshot: Snapshot) -> None:
    """`stage` checks a new run's. But a changed `parallel` block reruns no CPU stage, so it is checked here."""
    for name, run in snapshot.config.runs.items():
        if (receipt := snapshot.layout.weights(snapshot.config.weights_source(name).slug)).exists():
            run.parallel.check_model(name, WeightsReceipt.read(receipt).config | run.model.overrides)


def _as_typed(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
