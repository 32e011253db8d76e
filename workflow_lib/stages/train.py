"""The `train` stage, which trains a planned run and publishes its model, and the stages that try it out.

The store is the folder that holds one training's inputs and results. An attempt is one launch of its ranks.
"""

import json
import logging
import os
import shlex
from pathlib import Path

from workflow_lib.config.cluster import MemoryRequest
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.core import slurm
from workflow_lib.core.errors import ShardlineError, TrainingStoppedError
from workflow_lib.core.files import atomic_write_text, copy_file, remove_partials
from workflow_lib.core.processes import host_name
from workflow_lib.launch.container import build_module_command
from workflow_lib.launch.supervisor import Launcher, launch_nodes, run_attempt
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.runs import ProfileJob, TrainJob, TrialJob
from workflow_lib.training.attempts import Attempt, ExecutionConfig
from workflow_lib.training.environment import SiteInfo
from workflow_lib.training.publishing import publish_model
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def train(job: TrainJob, context: JobContext, launcher: Launcher = launch_nodes) -> None:
    """Trains the run unless the store has it finished, then copies the model and its logs to the run's folder.

    That folder also gets a link to the TensorBoard logs. Raises if training stops unfinished, even with a checkpoint to
    go on from. `launcher` starts the ranks. Tests pass one that runs them in the same process.
    """
    store, run = RunStore.for_run(context.layout, job.run), context.layout.run(job.run)
    run.tensorboard.unlink(missing_ok=True)
    run.tensorboard.symlink_to(os.path.relpath(store.tensorboard_dir, run.root))
    if store.is_finished:
        log.info("%s is already trained, as %s. Nothing to do.", job.run, store.root)
    else:
        _refuse_if_too_large(run.model_check_marker, context)
        _run_attempt(job, context, store, launcher)
    store.verify_exported_model()
    remove_partials(run.root, run.model.name)
    tokenizer_path = context.layout.tokenizer_metadata(job.tokenizer_slug)
    publish_model(store, run.model, tokenizer_path, job.settings.task, job.export_settings)
    _copy_validation_log(store, run.validation_log)
    copy_file(store.step_log_path, run.step_log)


def _refuse_if_too_large(model_check: Path, context: JobContext) -> None:
    """Raises if `check_model` found that the run does not fit in this machine's memory."""
    request = MemoryRequest.read_if_checked(model_check)
    if request and request.local_problem and request.local_host == host_name() and not context.on_cluster:
        raise ShardlineError(request.local_problem)


def _copy_validation_log(store: RunStore, target: Path) -> None:
    """Copies only the scores on the current validation data, which can change without a new training."""
    lines = list(read_step_log(store.validation_log_path))
    current = [line for line in lines if store.monitor and line["data"] == store.monitor.data_digest]
    if store.monitor and (not current or len(current) < len(lines)):
        log.warning("Steps that were trained before the validation data changed have no validation scores on it.")
    target.unlink(missing_ok=True)
    if current:
        atomic_write_text(target, "".join(f"{json.dumps(line)}\n" for line in current))


def trial(job: TrialJob, context: JobContext) -> None:
    """Launches a short trial of the run, and writes the measured memory and speed to the run's trial.json."""
    copy_file(_run_trial(job, context).trial_report_path, context.layout.run(job.run).trial_report)


def profile(job: ProfileJob, context: JobContext) -> None:
    """Launches a trial that also profiles a step, and writes its report and the trace to the run's folder."""
    attempt, run = _run_trial(job, context), context.layout.run(job.run)
    copy_file(attempt.trial_report_path, run.profile_report)
    copy_file(attempt.trace_path, run.trace)


def _run_trial(job: TrialJob, context: JobContext) -> Attempt:
    store = RunStore.for_run(context.layout, job.run)
    if not store.spec.steps:
        raise ShardlineError(f"The run '{job.run}' has `max_steps: 0`, so a trial has no step to run.")
    return _run_attempt(job, context, store, launch_nodes)


def _run_attempt(job: TrainJob, context: JobContext, store: RunStore, launcher: Launcher) -> Attempt:
    """Launches the ranks once, and raises unless they finish."""
    execution = _build_execution_config(job, context, store)
    is_trial, profiles = isinstance(job, TrialJob), isinstance(job, ProfileJob)
    attempt, outcome = run_attempt(store, execution, job.run, trial=is_trial, profile=profiles, launcher=launcher)
    if outcome.kind != "finished":
        advice = "Run the same command to go on. " if outcome.kind != "failed" and not context.on_cluster else ""
        error_class = TrainingStoppedError if outcome.kind == "stopped" else ShardlineError
        raise error_class(f"{outcome.message}\n{advice}This attempt's logs are in {attempt.root}.")
    log.info("%s", outcome.message)
    return attempt


def _build_execution_config(job: TrainJob, context: JobContext, store: RunStore) -> ExecutionConfig:
    """Adapts the run's settings to this machine, and to a model that cannot train on packed sequences."""
    settings, parallel = job.settings, job.settings.parallel
    request = MemoryRequest.read_if_checked(context.layout.run(job.run).model_check_marker)
    allocation = job.cluster.gpu_allocation(settings.resources, parallel, request)
    if parallel.nodes > 1 and not context.on_cluster:
        log.warning("parallel.nodes is %d, but outside SLURM there is one. The steps are the same.", parallel.nodes)
        parallel = parallel.for_single_node()
    if (batching := store.spec.resolve_batching(settings.batching)) != settings.batching:
        log.info("The micro-batches are padded, not packed: %s.", store.spec.unpackable_reason)
        parallel = parallel.model_copy(update={"attention": "sdpa"})
    container = job.cluster.container if context.on_cluster else None
    site_files = (job.cluster.setup, job.cluster.image) if context.on_cluster else ()
    digests = [DigestCache().digest(Path(file)) if file else None for file in site_files]
    return ExecutionConfig(
        batching=batching,
        parallel=parallel,
        staging=settings.staging,
        checkpoint=settings.checkpoint,
        watchdog=settings.watchdog,
        compile=settings.training.compile,
        memory_bytes=1e9 * allocation.memory_gb if context.on_cluster else None,
        plugins=job.plugins,
        sensitive=job.sensitive_datasets,
        cpus=allocation.cpus if context.on_cluster else context.num_cpus,
        given_gpus=context.on_cluster and allocation.gpus > 0,
        slurm_job=slurm.current_job_id() if context.on_cluster else None,
        site=SiteInfo.collect(*digests),
        container=[*shlex.split(container), *build_module_command(job.cluster.container_python)] if container else None,
    )
