"""Trains a run's identity unless that is finished, and shows the result under the run's name."""

import logging
import os
import shlex

from workflow_lib.core import slurm
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, copy_file, link_file, remove_partials, visible_files
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import TrainJob, TrialJob
from workflow_lib.training.attempts import Attempt, Placement
from workflow_lib.training.launch.supervisor import Launcher, launch, supervise
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)


def train(job: TrainJob, context: Context, launcher: Launcher = launch) -> None:
    store, run = Store.of_run(context.layout, job.run), context.layout.run(job.run)
    run.tensorboard.unlink(missing_ok=True)
    run.tensorboard.symlink_to(os.path.relpath(store.tensorboard, run.root))
    if store.finished:
        log.info("%s is already trained, as %s. Nothing to do.", job.run, store.root)
    else:
        _attempt(job, context, store, launcher)
    store.verify_model()
    remove_partials(run.root, run.model.name)
    with atomic_folder(run.model) as folder:
        for path in visible_files(store.model):
            # Small files are copied, so that editing one here cannot reach the store.
            (link_file if path.suffix == ".safetensors" else copy_file)(path, folder / path.relative_to(store.model))
    run.validations.unlink(missing_ok=True)
    if store.validations.exists() and store.validations.stat().st_size:
        copy_file(store.validations, run.validations)
    copy_file(store.steps, run.steps)


def trial(job: TrialJob, context: Context) -> None:
    store = Store.of_run(context.layout, job.run)
    if not store.spec.steps:
        raise ShardlineError(f"The run '{job.run}' has `max_steps: 0`, so there is nothing to rehearse.")
    copy_file(_attempt(job, context, store, launch).trial, context.layout.run(job.run).trial)


def _attempt(job: TrainJob, context: Context, store: Store, launcher: Launcher) -> Attempt:
    placement = _placement(job, context)
    attempt, outcome = supervise(store, placement, job.run, trial=isinstance(job, TrialJob), launcher=launcher)
    if outcome.kind != "finished":
        resumes = outcome.kind != "failed" and not context.on_cluster
        advice = "Run the same command to go on. " if resumes else ""
        raise ShardlineError(f"{outcome.message}\n{advice}This attempt's logs are in {attempt.root}.")
    log.info("%s", outcome.message)
    return attempt


def _placement(job: TrainJob, context: Context) -> Placement:
    settings, parallel = job.settings, job.settings.parallel
    allocation = job.cluster.allocate(settings.resources, parallel)
    if parallel.nodes > 1 and not context.on_cluster:
        log.warning("parallel.nodes is %d, but outside SLURM there is one. The steps are the same.", parallel.nodes)
        parallel = parallel.on_one_node()
    return Placement(
        batching=settings.batching,
        parallel=parallel,
        staging=settings.staging,
        checkpoint=settings.checkpoint,
        watchdog=settings.watchdog,
        plugins=job.plugins,
        sensitive=job.sensitive,
        cpus=allocation.cpus if context.on_cluster else context.cpus,
        given_gpus=context.on_cluster and allocation.gpus > 0,
        slurm_job=slurm.current_job() if context.on_cluster else None,
        container=shlex.split(job.cluster.container or ""),
    )
