"""Trains a run's identity unless that is finished, and shows the result under the run's name."""

import json
import logging
import os
import shlex
from pathlib import Path

from workflow_lib.core import slurm
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import copy_file, remove_partials, write_text
from workflow_lib.launch.supervisor import Launcher, launch, supervise
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.runs import TrainJob, TrialJob
from workflow_lib.training.attempts import Attempt, Placement
from workflow_lib.training.publishing import publish_model
from workflow_lib.training.steplog import read_log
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
    publish_model(store, run.model, context.layout.tokenizer(job.tokenizer), job.settings.task, job.exported)
    _copy_validations(store, run.validations)
    copy_file(store.steps, run.steps)


def _copy_validations(store: Store, target: Path) -> None:
    """Leaves out scores on validation data that has changed since, which did not retrain the model."""
    lines = list(read_log(store.validations))
    current = [line for line in lines if store.monitor and line["data"] == store.monitor.data_digest]
    if store.monitor and (not current or len(current) < len(lines)):
        log.warning("Steps that were trained before the validation data changed have no validation scores on it.")
    target.unlink(missing_ok=True)
    if current:
        write_text(target, "".join(f"{json.dumps(line)}\n" for line in current))


def trial(job: TrialJob, context: Context) -> None:
    store = Store.of_run(context.layout, job.run)
    if not store.spec.steps:
        raise ShardlineError(f"The run '{job.run}' has `max_steps: 0`, so there is nothing to rehearse.")
    copy_file(_attempt(job, context, store, launch).trial, context.layout.run(job.run).trial)


def _attempt(job: TrainJob, context: Context, store: Store, launcher: Launcher) -> Attempt:
    placement = _placement(job, context, store)
    attempt, outcome = supervise(store, placement, job.run, trial=isinstance(job, TrialJob), launcher=launcher)
    if outcome.kind != "finished":
        resumes = outcome.kind != "failed" and not context.on_cluster
        advice = "Run the same command to go on. " if resumes else ""
        raise ShardlineError(f"{outcome.message}\n{advice}This attempt's logs are in {attempt.root}.")
    log.info("%s", outcome.message)
    return attempt


def _placement(job: TrainJob, context: Context, store: Store) -> Placement:
    settings, parallel = job.settings, job.settings.parallel
    allocation = job.cluster.allocate(settings.resources, parallel)
    if parallel.nodes > 1 and not context.on_cluster:
        log.warning("parallel.nodes is %d, but outside SLURM there is one. The steps are the same.", parallel.nodes)
        parallel = parallel.on_one_node()
    if (batching := store.spec.batching_for(settings.batching)) != settings.batching:
        log.info("The micro-batches are padded, not packed: %s.", store.spec.packing_obstacle)
        parallel = parallel.model_copy(update={"attention": "sdpa"})
    return Placement(
        batching=batching,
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
