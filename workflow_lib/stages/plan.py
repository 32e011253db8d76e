"""Works out every step of a run and its identity, and gives that identity a place in the store."""

import logging
from pathlib import Path

import numpy as np

from workflow_lib.batching.continuation import continue_plan
from workflow_lib.batching.plan import Corpus, make_plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import Layout
from workflow_lib.core.units import in_words, plural
from workflow_lib.models.files import misfits
from workflow_lib.models.settings import TokenizerReceipt, WeightsReceipt
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.stages.continuation import ResumePoint
from workflow_lib.stages.jobs.base import Context
from workflow_lib.stages.jobs.runs import PlanJob
from workflow_lib.training.corrections import faults, upgrade_records, with_earlier_trainings
from workflow_lib.training.current import mark_current
from workflow_lib.training.monitor import Monitor
from workflow_lib.training.spec import Location, PlanReceipt, RunSpec, TrainingData
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)


def plan(job: PlanJob, context: Context) -> None:
    try:
        store = _plan(job, context.layout)
    except ShardlineError as error:
        raise ShardlineError(f"runs.{job.run}: {error}") from None
    spec, order = store.spec, store.plan.order
    tokens = int(store.plan.lengths[order].sum())
    receipt = PlanReceipt(
        identity=store.identity, fingerprint=job.fingerprint, steps=spec.steps, samples=len(order), tokens=tokens
    )
    receipt.write(context.layout.run(job.run).plan)

    ends = store.plan.epoch_ends
    per_epoch = f"{np.diff(ends, prepend=0)[-1]:,} an epoch" if len(ends) else "less than an epoch"
    start = "the model's own head" if spec.head.inherited else "a new head"
    start = start if job.model.pretrained else "from random weights"
    if spec.parent:
        start = f"going on after step {spec.parent.step:,} of {spec.parent.identity}"
        start += f", stepping over {plural(spec.training.skip_steps, 'step')}" * bool(spec.training.skip_steps)
    counts = (plural(spec.steps, "step"), per_epoch, plural(len(order), "sample"), plural(tokens, "token"))
    log.info("%s is %s: %s (%s), %s, %s; %s.", job.run, store.identity, *counts, start)


def _plan(job: PlanJob, layout: Layout) -> Store:
    mixture, training = job.mixture, job.training
    weights_path, tokenizer_path = layout.weights(job.weights.slug), layout.tokenizer(mixture.encoding.tokenizer.slug)
    weights, tokenizer = WeightsReceipt.read(weights_path), TokenizerReceipt.read(tokenizer_path)
    if problems := list(misfits(job.model, weights, tokenizer, mixture.encoding.cutoff_len)):
        raise ShardlineError("\n".join(map(" ".join, problems)))
    readers = [mixture.encoding.reader(layout, split) for split in mixture.splits]
    held_out = [mixture.encoding.reader(layout, split) for split in job.validation_splits]
    data, corpus = list(map(_describe, readers)), mixture.corpus(readers)
    _check_corpus(job, corpus)
    monitor = None
    if job.validation:
        metric = job.validation.metric or job.task.metrics[0]
        monitor = Monitor(settings=job.validation, metric=metric, data=list(map(_describe, held_out)))

    point = ResumePoint(Path(training.resume_from)) if training.resume_from else None
    if point:
        past = point.past(data, training.skip_steps)
        steps = continue_plan(corpus, job.step_rule, training.seed, past, training.epochs, training.max_steps)
    else:
        steps = make_plan(corpus, job.step_rule, training.seed, epochs=training.epochs, max_steps=training.max_steps)
    longest = max((int(reader.lengths().max()) for reader in [*readers, *held_out]), default=0)
    plugins = list(filter(None, [job.plugin_code, job.model_code.get(weights.config["model_type"])]))
    spec = RunSpec(
        data=data,
        plan=steps.digest,
        steps=steps.steps,
        longest=min(longest, mixture.encoding.cutoff_len),
        weights=weights,
        overrides=job.model.overrides,
        tokenizer=tokenizer,
        task=job.task,
        head=job.task.head(weights.config | job.model.overrides, readers, tokenizer),
        training=training,
        selection=monitor and monitor.selection,
        parent=point and point.parent,
        plugin_code="".join(plugin.own for plugin in plugins) or None,
        plugin_imports="".join(plugin.imports or "" for plugin in plugins) or None,
        run=job.run,
        location=Location(project=str(Path.cwd()), results=str(layout.root), store=str(layout.store_root)),
        config=job.config,
    )
    if point:
        point.check_same_model(spec)

    spec = with_earlier_trainings(spec, layout)
    store = Store(layout.store(spec.identity))
    if spec.replaces and not store.finished and (found := list(faults(Store(layout.store(spec.replaces))))):
        log.warning("%s is trained again, in place of %s: %s.", job.run, spec.replaces, in_words(found))
    origins = [weights_path.parent, tokenizer_path.parent, *([point.folder] if point else [])]
    store.create(spec, steps, [*origins, *(reader.folder for reader in readers)])
    store.set_monitor(monitor, [reader.folder for reader in held_out])
    if job.sensitive:  # the folder alone: its base weights are links to files that are not this run's
        store.root.chmod(0o700)
    upgrade_records(store)
    store.private.keep_urls(job.urls)
    store.note_planner(layout)
    mark_current(layout, job.config_name, job.run, store.identity)
    return store


def _describe(reader: CacheReader) -> TrainingData:
    reader.verify()
    return TrainingData(cache=reader.cache, content=reader.content_digest())


def _check_corpus(job: PlanJob, corpus: Corpus) -> None:
    if 0 < (samples := sum(corpus.sizes)) < job.step_rule.lanes:
        raise ShardlineError(f"batching.lanes is {job.step_rule.lanes}, but there are {samples} samples. Lower it.")
