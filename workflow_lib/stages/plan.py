"""Works out every step of a run and its identity, and gives that identity a place in the store."""

import logging

from workflow_lib.batching.order import epoch_quotas
from workflow_lib.batching.plan import Corpus, make_plan
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.units import plural
from workflow_lib.models.files import check_fit
from workflow_lib.models.settings import TokenizerReceipt, WeightsReceipt
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.runs import PlanJob
from workflow_lib.training.spec import PlanReceipt, RunSpec, TrainingData
from workflow_lib.training.store import Store

log = logging.getLogger(__name__)


def plan(job: PlanJob, context: Context) -> None:
    layout, mixture, training = context.layout, job.mixture, job.training
    weights_path = layout.weights(job.model.weights_source.slug)
    tokenizer_path = layout.tokenizer(job.model.tokenizer_source.slug)
    weights, tokenizer = WeightsReceipt.read(weights_path), TokenizerReceipt.read(tokenizer_path)
    readers = [mixture.encoding.reader(layout, split) for split in mixture.splits]
    for reader in readers:
        reader.verify()
    corpus = Corpus.of(readers, mixture.weights)
    labels = sorted({label for reader in readers for label in reader.cache.labels})
    try:
        check_fit(job.model, weights, tokenizer, mixture.encoding.cutoff_len)
        head = job.task.head(weights.config | job.model.overrides, labels if training.trains else None)
        _check_corpus(job, corpus)
    except ShardlineError as error:
        raise ShardlineError(f"runs.{job.run}: {error}") from None

    steps = make_plan(corpus, job.step_rule, training.seed, epochs=training.epochs, max_steps=training.max_steps)
    spec = RunSpec(
        data=[TrainingData(cache=reader.cache, content=reader.content_digest()) for reader in readers],
        plan=steps.digest,
        steps=steps.steps,
        longest=int(corpus.lengths.max(initial=0)),
        weights=weights,
        overrides=job.model.overrides,
        tokenizer=tokenizer,
        task=job.task,
        head=head,
        training=training,
        plugin_code=job.plugin_code,
        config=job.config,
    )
    store = Store(layout.store(spec.identity))
    store.create(spec, steps, [reader.folder for reader in readers], weights_path.parent, tokenizer_path.parent)
    tokens = int(corpus.lengths[steps.order].sum())
    PlanReceipt(identity=spec.identity, steps=steps.steps, samples=len(steps.order), tokens=tokens).write(
        layout.run(job.run).plan
    )
    per_epoch = -(-sum(corpus.sizes) // job.step_rule.size)
    log.info(
        "%s is %s: %s (%s an epoch), %s, %s; %s.",
        *(job.run, spec.identity, plural(steps.steps, "step"), f"{per_epoch:,}"),
        *(plural(len(steps.order), "sample"), plural(tokens, "token")),
        "the model's own head" if head.inherited else f"a new head with {plural(len(head.labels), 'output')}",
    )


def _check_corpus(job: PlanJob, corpus: Corpus) -> None:
    if 0 < (samples := sum(corpus.sizes)) < job.step_rule.lanes:
        raise ShardlineError(f"batching.lanes is {job.step_rule.lanes}, but there are {samples} samples. Lower it.")
    for split, quota in zip(job.mixture.splits, epoch_quotas(corpus.sizes, corpus.weights), strict=True):
        if not quota:
            raise ShardlineError(f"The weight of '{split.dataset}' gives it no sample in an epoch. Raise it.")
