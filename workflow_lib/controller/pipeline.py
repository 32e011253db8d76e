"""The one object that the Snakefile and the rules talk to."""

import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snakemake.io import ancient
from snakemake.settings.types import DeploymentMethod

from workflow_lib.config.documents import Document
from workflow_lib.config.loading import config_name, given_document, load_document, parse_config
from workflow_lib.config.problems import ConfigError
from workflow_lib.config.snapshot import DigestCache, Snapshot
from workflow_lib.controller import recovery, resources, summary
from workflow_lib.controller.ancient_inputs import examine_jobs_behind_ancient_inputs
from workflow_lib.controller.job_command import quote_job_commands
from workflow_lib.controller.resubmission import Resubmission, decide_retries
from workflow_lib.controller.shard_watch import check_shards
from workflow_lib.controller.staleness import RERUN_MARKER, JobGraph
from workflow_lib.core import slurm
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError, describe
from workflow_lib.core.files import write_text
from workflow_lib.models.settings import WeightsReceipt
from workflow_lib.training.current import mark_current
from workflow_lib.training.store import Store


class Pipeline:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        """`config` counts only for a Snakemake `module`. Otherwise the files are read anew, for their line numbers."""
        self._workflow = workflow
        self._module_config = None if workflow.modifier.is_main_snakefile() else config
        self._train_rule = workflow.modifier.modify_rulename("train")
        self._slurm_job = slurm.current_job()  # the executor will clear SLURM's variables
        self._digests = DigestCache()
        with _exit_on_error():
            self._snapshot, self._frozen = self._freeze() if workflow.is_main_process else self._thaw()
            self.layout = self._snapshot.layout
            self._graph = JobGraph(self._snapshot, self._digests)
            if workflow.is_main_process:
                self._inspect_results()
        examine_jobs_behind_ancient_inputs()
        quote_job_commands()  # in a job too, which starts one more Snakemake under srun

    def inputs(self, stage: str) -> Callable[[Any], list[Any]]:
        def files(wildcards: Any) -> list[Any]:
            job = self._graph.job(stage, **dict(wildcards.items()))
            inputs, gates = job.inputs(self.layout), job.gates(self.layout)
            (inputs if self._workflow.is_main_process and self._graph.is_stale(job) else gates).append(RERUN_MARKER)
            return [*map(str, inputs), *(ancient(str(path)) for path in gates)]

        return files

    def param(self, stage: str) -> Callable[[Any], str]:
        return lambda wildcards: self._graph.job(stage, **dict(wildcards.items())).param()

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
        with _exit_on_error():
            _check_stores(self._snapshot)
        recovery.register(self._slurm_job, self._workflow.non_local_exec, self._frozen)
        if self._workflow.non_local_exec:
            decide_retries(self._train_rule, Resubmission(self.layout).allows)

    def on_success(self) -> None:
        graph = JobGraph(self._snapshot, self._digests)
        with _exit_on_error():
            if stale := graph.stale_among(Path(output) for job in self._workflow.dag.jobs for output in job.output):
                raise ShardlineError(
                    f"{stale[0]} is not up to date: it, or the code that makes it, changed while the workflow ran. "
                    "Run the same command again."
                )
        summary.print_results(self._snapshot, graph)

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

    def _inspect_results(self) -> None:
        check_shards(self._snapshot, self._graph, self._digests)
        _check_placements(self._snapshot)
        self._graph.update_marker()
        self._digests.save()
        for run in self._snapshot.config.runs:
            if not self._graph.is_stale(self._graph.job("plan", run=run)):  # another config may have planned it
                mark_current(self.layout, self._snapshot.config_name, run, Store.of_run(self.layout, run).identity)

    def _freeze(self) -> tuple[Snapshot, Path]:
        settings = self._workflow.config_settings
        if "--nolock" not in sys.argv:  # `shardline status` only looks
            recovery.recover()
        document, name = self._document(), config_name(list(map(Path, settings.configfiles)), settings.config)
        try:
            snapshot = Snapshot.take(parse_config(document), self._digests, name)
        except ConfigError as error:
            raise ConfigError(problem.at(document.place(problem.keys)) for problem in error.problems) from None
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


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Prints a user's mistake without Snakemake's traceback."""
    try:
        yield
    except (ShardlineError, OSError) as error:
        console.print(f"Error: {describe(error)}", style="bold red")
        sys.exit(1)


def _check_stores(snapshot: Snapshot) -> None:
    """Stops before `train` deletes a model whose store is gone: that model may be the only copy."""
    for run in snapshot.config.runs:
        if snapshot.layout.run(run).model.exists() and Store.planned(snapshot.layout, run):
            Store.of_run(snapshot.layout, run)


def _check_placements(snapshot: Snapshot) -> None:
    """`stage` checks a new run's. But a changed `parallel` block reruns no CPU stage, so it is checked here."""
    for name, run in snapshot.config.runs.items():
        if (receipt := snapshot.layout.weights(snapshot.config.weights_source(name).slug)).exists():
            run.parallel.check_model(name, WeightsReceipt.read(receipt).config | run.model.overrides)


def _as_typed(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
