"""Works out every step of a run and its identity, and gives that identity a place in the store."""

import logging
from pathlib import Path

import numpy as np

from workflow_lib.batching.continuation import continue_plan
from workflow_lib.batching.plan import CorpusIndex, make_plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.files import find_incompatible_settings
from workflow_lib.models.settings import TokenizerMetadata, WeightsMetadata
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.runs import PlanJob
from workflow_lib.stages.resume import ResumeCheckpoint
from workflow_lib.training.current_trainings import record_current_training
from workflow_lib.training.spec import PlanMetadata, RunLocation, RunSpec, TokenizedDataset
from workflow_lib.training.store import RunStore
from workflow_lib.training.upgrades import find_known_bugs, resolve_spec_against_store, upgrade_v1_provenance
from workflow_lib.training.validation_monitor import ValidationMonitor

log = logging.getLogger(__name__)


def plan(job: PlanJob, context: JobContext) -> None:
    try:
        store = _plan_run(job, context.layout)
    except ShardlineError as error:
        raise ShardlineError(f"runs.{job.run}: {error}") from None
    spec, order = store.spec, store.plan.order
    tokens = int(store.plan.lengths[order].sum())
    receipt = PlanMetadata(
        identity=store.identity, fingerprint=job.fingerprint, steps=spec.steps, samples=len(order), tokens=tokens
    )
    receipt.write(context.layout.run(job.run).plan)

    ends = store.plan.epoch_ends
    per_epoch = f"{np.diff(ends, prepend=0)[-1]:,} an epoch" if len(ends) else "less than an epoch"
    start = "the model's own head" if spec.head.inherited else "a new head"
    start = start if job.model.pretrained else "from random weights"
    if spec.parent:
        start = f"going on after step {spec.parent.step:,} of {spec.parent.identity}"
        start += f", stepping over {format_count(spec.training.skip_steps, 'step')}" * bool(spec.training.skip_steps)
    counts = (
        format_count(spec.steps, "step"),
        per_epoch,
        format_count(len(order), "sample"),
        format_count(tokens, "token"),
    )
    log.info("%s is %s: %s (%s), %s, %s; %s.", job.run, store.identity, *counts, start)


def _plan_run(job: PlanJob, layout: ResultsLayout) -> RunStore:
    mixture, training = job.mixture, job.training
    weights_path, tokenizer_path = (
        layout.weights_metadata(job.weights.slug),
        layout.tokenizer_metadata(mixture.encoding.tokenizer.slug),
    )
    weights, tokenizer = WeightsMetadata.read(weights_path), TokenizerMetadata.read(tokenizer_path)
    if problems := list(find_incompatible_settings(job.model, weights, tokenizer, mixture.encoding.cutoff_len)):
        raise ShardlineError("\n".join(map(" ".join, problems)))
    readers = [mixture.encoding.open_reader(layout, split) for split in mixture.splits]
    held_out = [mixture.encoding.open_reader(layout, split) for split in job.validation_splits]
    data, corpus = list(map(_describe_training_data, readers)), mixture.build_corpus(readers)
    _check_enough_samples(job, corpus)
    monitor = None
    if job.validation:
        metric = job.validation.metric or job.task.metrics[0]
        monitor = ValidationMonitor(
            settings=job.validation, metric=metric, data=list(map(_describe_training_data, held_out))
        )

    point = ResumeCheckpoint(Path(training.resume_from)) if training.resume_from else None
    if point:
        past = point.data_history(data, training.skip_steps)
        steps = continue_plan(corpus, job.step_rule, training.seed, past, training.epochs, training.max_steps)
    else:
        steps = make_plan(corpus, job.step_rule, training.seed, epochs=training.epochs, max_steps=training.max_steps)
    longest = max((int(reader.read_lengths().max()) for reader in [*readers, *held_out]), default=0)
    plugins = list(filter(None, [job.plugin_code, job.model_plugin_code.get(weights.config["model_type"])]))
    spec = RunSpec(
        data=data,
        plan=steps.digest,
        steps=steps.num_steps,
        longest=min(longest, mixture.encoding.cutoff_len),
        weights=weights,
        overrides=job.model.overrides,
        tokenizer=tokenizer,
        task=job.task,
        head=job.task.head(weights.config | job.model.overrides, readers, tokenizer),
        training=training,
        selection=monitor and monitor.selection_digest,
        parent=point and point.parent,
        plugin_code="".join(plugin.source_digest for plugin in plugins) or None,
        plugin_imports="".join(plugin.imports_digest or "" for plugin in plugins) or None,
        run=job.run,
        location=RunLocation(project=str(Path.cwd()), results=str(layout.root), store=str(layout.store_root)),
        config=job.config,
    )
    if point:
        point.check_same_model(spec)

    spec = resolve_spec_against_store(spec, layout)
    store = RunStore(layout.store_dir(spec.identity))
    if (
        spec.replaces
        and not store.is_finished
        and (found := list(find_known_bugs(RunStore(layout.store_dir(spec.replaces)))))
    ):
        log.warning("%s is trained again, in place of %s: %s.", job.run, spec.replaces, join_with_and(found))
    origins = [weights_path.parent, tokenizer_path.parent, *([point.folder] if point else [])]
    store.create(spec, steps, [*origins, *(reader.folder for reader in readers)])
    store.set_monitor(monitor, [reader.folder for reader in held_out])
    if job.sensitive:  # the folder alone: its base weights are links to files that are not this run's
        store.root.chmod(0o700)
    upgrade_v1_provenance(store)
    store.private.save_urls(job.urls)
    store.register_results_dir(layout)
    record_current_training(layout, job.config_name, job.run, store.identity)
    return store


def _describe_training_data(reader: CacheReader) -> TokenizedDataset:
    reader.verify()
    return TokenizedDataset(cache=reader.cache, content=reader.content_digest())


def _check_enough_samples(job: PlanJob, corpus: CorpusIndex) -> None:
    if 0 < (samples := sum(corpus.dataset_sizes)) < job.step_rule.lanes:
        raise ShardlineError(f"batching.lanes is {job.step_rule.lanes}, but there are {samples} samples. Lower it.")
