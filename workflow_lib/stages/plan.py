"""The `plan` stage: fixes the samples of every step, computes the training's identity, and creates its store folder.

The identity is a hash of the training's inputs. It names the folder in the store that holds all the training's files.
"""

import logging
from itertools import chain, islice
from pathlib import Path

import numpy as np

from workflow_lib.batching.continuation import continue_plan
from workflow_lib.batching.plan import make_plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import copy_file
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.models.files import find_incompatible_settings
from workflow_lib.models.settings import TokenizerMetadata, WeightsMetadata
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.tars import read_split
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.runs import PlanJob
from workflow_lib.stages.resume import ResumeCheckpoint
from workflow_lib.tagging.word_rule import WORD_RULE_FILE, WordRule
from workflow_lib.training.current_trainings import record_current_training
from workflow_lib.training.spec import PlanMetadata, RunLocation, RunSpec, TokenizedDataset
from workflow_lib.training.store import RunStore
from workflow_lib.training.upgrades import (
    find_earlier_tokens,
    find_known_bugs,
    resolve_spec_against_store,
    upgrade_v1_provenance,
)
from workflow_lib.training.validation_monitor import ValidationMonitor

MAX_WORD_RULE_RECORDS = 20_000
"""From how many of each dataset's first records a tagger learns how to split text into words."""

log = logging.getLogger(__name__)


def plan(job: PlanJob, context: JobContext) -> None:
    """Plans the run in the store, writes the plan.json that ties the run's name to its identity, and logs a summary.

    It also records that this project uses the training, so that `shardline gc` keeps it.
    """
    try:
        store = _create_store(job, context.layout)
    except ShardlineError as error:
        raise ShardlineError(f"runs.{job.run}: {error}") from None
    spec, epoch_ends, sizes = store.spec, store.plan.epoch_ends, [data.cache.num_samples for data in store.spec.data]
    consumed = store.plan.count_consumed(spec.steps, sizes)
    counts = {"steps": spec.steps, "samples": len(store.plan.order), "tokens": sum(tokens for _, tokens in consumed)}
    by_dataset = zip(job.mixture.splits, consumed, sizes, strict=True)
    passes = {split.dataset: samples / size for split, (samples, _), size in by_dataset}
    metadata = PlanMetadata(identity=store.identity, fingerprint=job.fingerprint, passes=passes, **counts)
    metadata.write(context.layout.run(job.run).plan)

    per_epoch = f"{np.diff(epoch_ends, prepend=0)[-1]:,} an epoch" if len(epoch_ends) else "less than an epoch"
    head = "the model's own head" if spec.head.inherited else "a new head"
    start = head if job.model.pretrained else "from random weights"
    if spec.parent:
        skipped = spec.training.skip_steps
        start = f"going on after step {spec.parent.step:,} of {spec.parent.identity}"
        start += f", stepping over {format_count(skipped, 'step')}" if skipped else ""
    steps, samples, tokens = (format_count(count, noun.removesuffix("s")) for noun, count in counts.items())
    log.info("%s is %s: %s (%s), %s, %s; %s.", job.run, store.identity, steps, per_epoch, samples, tokens, start)
    if len(passes) > 1 or (passes and not job.training.epochs):
        each = [f"{count:,.2f} over {name}" for name, count in passes.items()]
        log.info("The passes of %s are %s.", job.run, join_with_and(each))


def _create_store(job: PlanJob, layout: ResultsLayout) -> RunStore:
    """Builds the run's plan and spec, and returns the store folder of their identity, which may exist already."""
    mixture, encoding, training = job.mixture, job.mixture.encoding, job.training
    weights_path = layout.weights_metadata(job.weights.slug)
    tokenizer_path = layout.tokenizer_metadata(encoding.tokenizer.slug)
    weights, tokenizer = WeightsMetadata.read(weights_path), TokenizerMetadata.read(tokenizer_path)
    if problems := list(find_incompatible_settings(job.model, weights, tokenizer, encoding.cutoff_len)):
        raise ShardlineError("\n".join(map(" ".join, problems)))
    readers = [encoding.open_reader(layout, split) for split in mixture.splits]
    readers = [find_earlier_tokens(reader, job.config, job.run, tokenizer, layout) for reader in readers]
    held_out = [encoding.open_reader(layout, split) for split in job.validation_splits]
    data, corpus = list(map(_verify_and_describe, readers)), mixture.build_corpus(readers, layout)
    if 0 < (samples := sum(corpus.dataset_sizes)) < job.step_rule.lanes:
        raise ShardlineError(f"batching.lanes is {job.step_rule.lanes}, but there are {samples} samples. Lower it.")
    monitor = None
    if job.validation:
        metric, validation_data = job.validation.metric or job.task.metrics[0], map(_verify_and_describe, held_out)
        monitor = ValidationMonitor(settings=job.validation, metric=metric, data=list(validation_data))

    resumed = ResumeCheckpoint(Path(training.resume_from)) if training.resume_from else None
    if resumed:
        history = resumed.data_history(data, training.skip_steps)
        steps = continue_plan(corpus, job.step_rule, training.seed, history, training.length)
    else:
        steps = make_plan(corpus, job.step_rule, training.seed, training.length)
    longest = max((reader.find_max_length() for reader in [*readers, *held_out]), default=0)
    plugins = list(filter(None, [job.plugin_code, job.model_plugin_code.get(weights.config["model_type"])]))
    spec = RunSpec(
        data=data,
        plan=steps.digest,
        steps=steps.num_steps,
        longest=min(longest, encoding.cutoff_len),
        weights=weights,
        overrides=job.model.overrides,
        tokenizer=tokenizer,
        task=job.task,
        head=job.task.head(weights.config | job.model.overrides, readers, tokenizer),
        training=training,
        selection=monitor and monitor.selection_digest,
        parent=resumed and resumed.parent,
        plugin_code="".join(plugin.source_digest for plugin in plugins) or None,
        plugin_imports="".join(plugin.imports_digest or "" for plugin in plugins) or None,
        run=job.run,
        location=RunLocation(project=str(Path.cwd()), results=str(layout.root), store=str(layout.store_root)),
        config=job.config,
    )
    if resumed:
        resumed.check_same_model(spec)

    spec = resolve_spec_against_store(spec, layout)
    store = RunStore(layout.store_dir(spec.identity))
    replaced = RunStore(layout.store_dir(spec.replaces)) if spec.replaces and not store.is_finished else None
    if replaced and (bugs := list(find_known_bugs(replaced))):
        log.warning("%s is trained again, in place of %s: %s.", job.run, spec.replaces, join_with_and(bugs))
    model_dirs = [weights_path.parent, tokenizer_path.parent, *([resumed.folder] if resumed else [])]
    store.create(spec, steps, [*model_dirs, *(reader.folder for reader in readers)])
    store.set_monitor(monitor, [reader.folder for reader in held_out])
    if job.task.reads == (TaggedText,) and mixture.splits:
        records = (islice(read_split(split.shard_dir(layout)), MAX_WORD_RULE_RECORDS) for split in mixture.splits)
        WordRule.fit(record.content for record in chain.from_iterable(records)).write(store.word_rule_path)
    elif not mixture.splits and (rule := _find_base_dir(job, layout) / WORD_RULE_FILE).is_file():
        copy_file(rule, store.word_rule_path)
    if job.sensitive:  # the folder alone: its base weights are links to files that are not this run's
        store.root.chmod(0o700)
    upgrade_v1_provenance(store)
    store.private.save_urls(job.urls)
    store.register_results_dir(layout)
    record_current_training(layout, job.config_name, job.run, store.identity)
    return store


def _find_base_dir(job: PlanJob, layout: ResultsLayout) -> Path:
    """Returns the folder in which a base model that Shardline has trained keeps its word rule."""
    if job.weights.is_run:
        return layout.run(job.weights.name).model
    folder = Path(job.weights.name).expanduser()
    return folder.resolve().parent if job.weights.is_checkpoint else folder


def _verify_and_describe(reader: CacheReader) -> TokenizedDataset:
    reader.verify()
    return TokenizedDataset(cache=reader.cache, content=reader.content_digest())
