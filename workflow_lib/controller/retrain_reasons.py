"""Explains, for `shardline status`, which bug fixes change the result of a training from an earlier release."""

from collections.abc import Iterator

import numpy as np

from workflow_lib.batching.mixing import compute_subset_sizes
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.models.tokenizer import decode, load_fast_tokenizer
from workflow_lib.shards.cache import INPUT_IDS
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import RunStore
from workflow_lib.training.upgrades import find_known_bugs


def find_retrain_reasons(snapshot: ConfigSnapshot, run: str) -> Iterator[str]:
    """Yields, as part of a sentence, each reason why a bug fix retrains the run. This release's trainings have none.

    The training is that of the model in the run's folder, or else the one that `plan` last chose for the run.
    """
    layout, record = snapshot.layout, snapshot.layout.run(run).model / PROVENANCE_FILE
    identity = Provenance.read(record).identity if record.exists() else None
    store = RunStore(layout.store_dir(identity)) if identity else RunStore.for_run_if_planned(layout, run)
    if not store or not store.attempts_dir.exists() or store.spec.format_version > 1:
        return
    yield from find_known_bugs(store)
    yield from _leak_reasons(snapshot, run, store)
    yield from _resampled_subset_reasons(snapshot, run, store)
    preamble, _, own_template = (store.spec.tokenizer.chat_template or "").partition("inline_system and messages")
    if "inline_tools = true" in preamble and "tool_calls" in own_template and _has_tool_calls(store):
        yield "its tool calls were written as text, and not in its chat template's own syntax"
    if (base := snapshot.config.base_run(run)) and any(find_retrain_reasons(snapshot, base)):
        yield f"it starts from {base}, which will train again"


def _leak_reasons(snapshot: ConfigSnapshot, run: str, store: RunStore) -> Iterator[str]:
    recorded = store.spec.config["datasets"]
    for name in snapshot.config.runs[run].datasets_trained_on:
        is_new = snapshot.config.datasets[name].leaks == "drop" and recorded.get(name, {}).get("leaks") == "warn"
        if is_new and (report := snapshot.layout.validation_report(name)).exists():
            warnings = ValidationReport.read(report).warnings
            if any(finding.kind == "leak" and "also in train)" in finding.message for finding in warnings):
                yield f"it trained on held-out records of {name}, which are now dropped. `leaks: warn` keeps the model"


def _resampled_subset_reasons(snapshot: ConfigSnapshot, run: str, store: RunStore) -> Iterator[str]:
    sizes = {data.cache.dataset: data.cache.num_samples for data in store.spec.data}
    if list(sizes) != snapshot.config.runs[run].datasets_trained_on or not sizes:
        return
    is_seen = np.zeros(sum(sizes.values()), dtype=bool)
    is_seen[store.plan.order] = True
    subsets = compute_subset_sizes(snapshot.config.runs[run].data.datasets, sizes)
    for name, seen in zip(sizes, np.split(is_seen, np.cumsum(list(sizes.values()))[:-1]), strict=True):
        if seen.sum() > subsets[name]:
            yield f"it saw {seen.sum():,} samples of {name}, where a fixed subset of {subsets[name]:,} was asked for"


def _has_tool_calls(store: RunStore) -> bool:
    tokenizer = load_fast_tokenizer(store.tokenizer_dir)
    samples = (sample.fields[INPUT_IDS].tolist() for reader in store.train_readers for sample in reader)
    return any("<tool_call>" in decode(tokenizer, ids).replace(" ", "") for ids in samples)
