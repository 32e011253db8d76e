"""Connects the Snakefile and its rules to the rest of Shardline, through one `Pipeline` object.

A stage is the Python code behind one rule, and has the rule's name. The snapshot is the validated config with the
digests of its input files, saved for the jobs. A job is stale if its outputs differ from what a clean build would give.
The store keeps each training's checkpoints.
"""

import shlex
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from shutil import which
from typing import Any

from snakemake.io import ancient

from workflow_lib.config.loading import document_from_dict, load_document, make_config_name, parse_config
from workflow_lib.config.problems import ConfigError
from workflow_lib.config.raw_inputs import MAX_QUICK_HASH_BYTES, DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.controller import recovery, resources, snakemake_internals, summary
from workflow_lib.controller.group_scheduler import GroupScheduler
from workflow_lib.controller.hashing_jobs import describe_unhashed, hash_in_jobs
from workflow_lib.controller.job_groups import Dependencies, Node
from workflow_lib.controller.preflight import check_results, check_stores
from workflow_lib.controller.resubmission import ResubmissionPolicy
from workflow_lib.controller.slurm_executor import adapt_slurm_plugin, can_submit_groups
from workflow_lib.controller.snakemake_internals import WorkflowState
from workflow_lib.controller.staleness import RERUN_MARKER, JobGraph
from workflow_lib.controller.terminal_output import StageLines
from workflow_lib.core import slurm
from workflow_lib.core.console import console, exit_on_user_error
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.launch.container import build_module_command
from workflow_lib.stages.jobs import JOB_CLASSES, Job
from workflow_lib.tracking.follower import start_follower
from workflow_lib.training.current_trainings import record_current_training
from workflow_lib.training.store import RunStore


class Pipeline:
    """Loads the config for a Snakefile, and gives the rules their jobs, params, resources, targets and handlers.

    `layout` builds the paths under `results`, from which the rules take their inputs and outputs.
    """

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        """Snapshots the config in the main Snakemake process. Inside a job, it loads that snapshot instead.

        `config` is used only in a Snakemake `module`. Otherwise the files are read again, for their line numbers.
        The main process also clears a killed controller's lock, checks the existing results and marks stale jobs.
        """
        self._workflow = WorkflowState(workflow)
        self._module_config = config if self._workflow.is_module else None
        self._slurm_job = slurm.current_job_id()  # the executor will clear SLURM's variables
        self._digests = DigestCache(max_bytes=MAX_QUICK_HASH_BYTES)
        with exit_on_user_error():
            if self._workflow.is_main_process:
                self._snapshot, self._snapshot_path = self._create_snapshot()
            else:
                self._snapshot_path = self._workflow.configfiles[-1].with_suffix(".json")
                self._snapshot = ConfigSnapshot.load(self._snapshot_path)
            self.layout = self._snapshot.layout
            self._graph = JobGraph(self._snapshot, self._digests)
            if self._workflow.is_main_process:
                self._check_existing_results()
        if self._workflow.uses_conda and not which("conda"):
            self._workflow.set_conda_base(Path(sys.prefix))
        snakemake_internals.examine_jobs_behind_ancient_inputs()
        snakemake_internals.quote_job_commands()  # in a job too, which may start one more Snakemake under srun
        if self._workflow.is_main_process:
            self._stages = {self._workflow.rule_name(stage): stage for stage in JOB_CLASSES}
            self._stage_lines = StageLines(self._stages)
            if self._workflow.has_default_output and not self._workflow.is_dry_run:
                snakemake_internals.filter_terminal_output(self._stage_lines)
            adapt_slurm_plugin()
            snakemake_internals.call_before_first_job(self._start)
            snakemake_internals.call_after_dry_run(self._print_totals)

    def job(self, stage: str, wildcards: Any) -> Job:
        """Returns the job that a rule runs for these wildcards."""
        return self._graph.get_job(stage, **dict(wildcards.items()))

    def rerun_marker(self, stage: str) -> Callable[[Any], Any]:
        """Returns an input function for the file that makes a stale job rerun. For other jobs it is `ancient`."""

        def marker(wildcards: Any) -> Any:
            is_stale = self._workflow.is_main_process and self._graph.is_stale(self.job(stage, wildcards))
            return str(RERUN_MARKER) if is_stale else ancient(str(RERUN_MARKER))

        return marker

    def param(self, stage: str) -> Callable[[Any], str]:
        """Returns a params function whose value changes when the job's settings, raw data or code do."""
        return lambda wildcards: self.job(stage, wildcards).snakemake_param()

    def resources(self, stage: str) -> dict[str, Callable[[Any], Any]]:
        """Returns a rule's SLURM resources."""
        return resources.build_rule_resources(self._snapshot, partial(self.job, stage))

    def cluster_flag(self, wildcards: Any) -> str:
        """Returns the flag that tells `check_model` whether the run will train in a SLURM job."""
        return resources.get_cluster_flag(self._workflow, self.layout.run(wildcards.run))

    def max_threads(self, wildcards: Any) -> int:
        """Returns `--cores` for a local run. On a cluster it returns 1, since the allocation decides."""
        return self._workflow.local_cores()

    def shell_prefix(self) -> str:
        """Returns Snakemake's usual strict mode, and the shell functions `shardline_stage` and `shardline_launch`.

        Both run a stage. `shardline_launch` stays outside the cluster's container, since it has to call srun.
        """
        stage, launch = self._stage_command(in_container=True), self._stage_command(in_container=False)
        prefix = f'set -euo pipefail; shardline_stage() {{ {stage} "$@"; }}; shardline_launch() {{ {launch} "$@"; }}; '
        return prefix.replace("{", "{{").replace("}", "}}")

    def conda_environment(self, wildcards: Any) -> str | None:
        """Returns the conda environment that Shardline is installed in with `--sdm conda`, and None without.

        It is also None where there is no `conda` to activate it with, as under micromamba. Jobs then get the same
        environment from the Snakemake that starts them.
        """
        is_in_conda = self._workflow.uses_conda and Path(sys.prefix, "conda-meta").is_dir()
        return sys.prefix if is_in_conda and which("conda") else None

    def prepare_targets(self) -> list[str]:
        """Returns the inputs of the `prepare` rule: everything that can be made before any training."""
        layout, config = self.layout, self._snapshot.config
        manifests = [layout.manifest(name, split) for name, data in config.datasets.items() for split in data.sources]
        # A run that starts from another cannot be planned until its base run is trained.
        plannable = [layout.run(name) for name in config.runs if not config.base_run(name)]
        runs = [path for run in plannable for path in (run.staging_manifest, run.model_check_marker)]
        runs += [layout.run(name).lengths for name in config.runs]
        return [str(path) for path in (*manifests, *map(layout.validation_marker, config.datasets), *runs)]

    def all_targets(self) -> list[str]:
        """Returns the inputs of the `all` rule. Every result is listed, so that Snakemake makes a deleted one again."""
        config, paths = self._snapshot.config, list[Path]()
        for name in config.runs:
            run = self.layout.run(name)
            predictions = [run.predictions(*split) for split in config.predicted_splits(name)]
            paths += [run.plan, run.staging_manifest, run.model, run.step_log, *predictions, run.metrics, run.report]
            paths += map(run.applied_manifest, config.runs[name].data.applied_datasets)
        paths += map(self.layout.baseline_metrics, config.baselines)
        paths += self._graph.get_job("compare").outputs(self.layout) if config.runs else []
        return [*self.prepare_targets(), *map(str, paths)]

    def on_start(self) -> None:
        """Checks the stores, and records this Snakemake process. A second call changes nothing."""
        with exit_on_user_error():
            check_stores(self._snapshot)
        recovery.register_controller(self._slurm_job, self._workflow.submits_jobs(), self._snapshot_path)

    def on_success(self) -> None:
        """Prints the results. Exits with an error instead if an output became stale while the workflow ran."""
        graph = JobGraph(self._snapshot, self._digests)
        with exit_on_user_error():
            if stale := graph.filter_stale_outputs(self._workflow.outputs()):
                why = "it, or the code that makes it, changed while the workflow ran"
                raise ShardlineError(f"{stale[0]} is not up to date: {why}. Run the same command again.")
        summary.print_results(self._snapshot, graph)

    def on_error(self) -> None:
        """Prints the error message of each failed job."""
        summary.print_failures(self._workflow.failed_logs())

    def _start(self, scheduler: Any) -> None:
        """Prepares for the first job. On a cluster, it turns on groups and resubmitting."""
        self.on_start()
        if self._snapshot.config.tracking:
            start_follower(self._snapshot_path)
        dependencies = self._workflow.dependencies()
        jobs = self._find_submittable_jobs(dependencies) if self._workflow.submits_jobs() else {}
        self._stage_lines.expect(node for node in dependencies if node not in jobs)
        trainings = ResubmissionPolicy(self.layout) if jobs else None
        if trainings and can_submit_groups(snakemake_internals.get_remote_executor(scheduler)):
            GroupScheduler(scheduler, self._snapshot, jobs, dependencies, trainings, self._stage_lines.expect)
        elif trainings:  # as under another executor, which submits each job alone
            runs = {node: job.wildcards["run"] for node, job in jobs.items() if job.stage == "train"}
            snakemake_internals.retry_while(lambda node: node in runs and trainings.should_resubmit(runs[node]))

    def _print_totals(self) -> None:
        dependencies = self._workflow.dependencies()
        summary.print_dry_run_totals(self._snapshot, self._find_submittable_jobs(dependencies), dependencies)

    def _find_submittable_jobs(self, dependencies: Dependencies) -> dict[Node, Job]:
        nodes = (node for node in dependencies if node.name in self._stages and self._workflow.is_submittable(node))
        return {node: self.job(self._stages[node.name], node.wildcards) for node in nodes}

    def _stage_command(self, in_container: bool) -> str:
        python, arguments = (
            shlex.join([sys.executable, "-m"]),
            shlex.join(["workflow_lib.stages", str(self._snapshot_path)]),
        )
        if not self._workflow.is_cluster_job:
            return f"exec {python} {arguments}"
        cluster = self._snapshot.config.cluster
        if in_container and cluster.container:
            python = f"{cluster.container} {shlex.join(build_module_command(cluster.container_python))}"
        # Without `set -u`, since `module` and conda's scripts read unset variables.
        setup = f"set +u; source {shlex.quote(str(Path(cluster.setup).absolute()))}; " if cluster.setup else ""
        return f"{setup}exec {python} {arguments} --on-cluster"

    def _load_document(self) -> ConfigDocument:
        workflow, config = self._workflow, self._module_config
        if config is None:
            return load_document(list(map(_relative_to_cwd, workflow.configfiles)), workflow.config_overrides)
        if workflow.has_prefix:
            raise ShardlineError("Shardline's module takes no `prefix`. Set `results` in its config instead.")
        return document_from_dict(config, "the module's config") if config else load_document()

    def _check_existing_results(self) -> None:
        check_results(self._snapshot, self._graph, self._digests)
        self._graph.update_rerun_marker()
        self._digests.save()
        for run in self._snapshot.config.runs:
            if not self._graph.is_stale(self._graph.get_job("plan", run=run)):  # another config may have planned it
                identity = RunStore.for_run(self.layout, run).identity
                record_current_training(self.layout, self._snapshot.config_name, run, identity)

    def _hash_remaining(self, snapshot: ConfigSnapshot) -> ConfigSnapshot:
        """Hashes the large files that are new: in jobs on a cluster, and not at all in a dry run."""
        if not snapshot.list_unhashed():
            return snapshot
        if self._workflow.is_dry_run:
            console.print(f"A dry run does not hash {describe_unhashed(snapshot)}, and counts all of that as new.")
            return snapshot
        self._digests.save()
        if not snapshot.config.cluster.cpu_jobs.local and self._workflow.will_submit_to_slurm():
            hash_in_jobs(snapshot)
        self._digests = DigestCache()
        return ConfigSnapshot.from_config(snapshot.config, self._digests, snapshot.config_name)

    def _create_snapshot(self) -> tuple[ConfigSnapshot, Path]:
        recovery.clear_stale_lock()
        configfiles = self._workflow.configfiles
        document, name = self._load_document(), make_config_name(configfiles, self._workflow.config_overrides)
        try:
            snapshot = self._hash_remaining(ConfigSnapshot.from_config(parse_config(document), self._digests, name))
        except ConfigError as error:
            problems = (problem.with_default_location(document.locate(problem.keys)) for problem in error.problems)
            raise ConfigError(problems) from None
        path = snapshot.save()
        # Snakemake passes its config files on to the jobs. In place of the user's files, jobs get an empty file whose
        # name leads to the snapshot. A workflow that includes Shardline as a module keeps its config files.
        if not (pointer := path.with_suffix(".yaml")).exists():
            atomic_write_text(pointer, "{}")
        self._workflow.replace_configfiles([*(configfiles if self._workflow.is_module else ()), pointer.absolute()])
        return snapshot, path


def _relative_to_cwd(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
